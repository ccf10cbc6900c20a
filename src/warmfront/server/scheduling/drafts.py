"""Drafts: guesses at a reply's next tokens, which one pass then checks together.

A draft is what a grammar forces, or what an `NgramDrafter` expects from the prompt, the reply and
the workspace's recent replies. Each token is still chosen from its own logits, and a guess only
decides whether the next row is of use. So sampling keeps its distribution.

Unless the engine is exact, a pass that checks a draft has prefill's arithmetic, which rounds
unlike decoding's, but alike for drafts of any length. So *where* a reply is checked depends on
tokens alone, and timings decide only how many at a time. Equal requests then get equal answers.
"""

from collections import defaultdict, deque
from statistics import median

from cachetools import LRUCache

from warmfront.engine.base import EngineInfo
from warmfront.server.cuts import cuts_matter, lone_tokens_round_apart, replies_equal_prefill
from warmfront.server.jobs import Job, Scope
from warmfront.server.scheduling.ngram_drafter import MAX_DRAFT_TOKENS, Ids, NgramDrafter

_TIMINGS = 9
_REMEMBERED_TOKENS = 8192
_REMEMBERED_REPLIES = 256
_WORKSPACE_BYTES = 4 * _REMEMBERED_TOKENS + 200 * _REMEMBERED_REPLIES


class Drafts:
    """What lookups share: each workspace's recent replies, and the cost of a pass."""

    def __init__(self, info: EngineInfo, *, enabled: bool, size_bytes: int) -> None:
        self._info, self._is_exact = info, replies_equal_prefill(info)
        self._enabled, self._remember = enabled, size_bytes > 0
        self._replies: LRUCache[Scope, dict[int, Ids]] = LRUCache(
            size_bytes // _WORKSPACE_BYTES + 1
        )
        """By the hash of their prompt, the oldest first."""
        self._plain_s = defaultdict[int, deque[float]](lambda: deque(maxlen=_TIMINGS))
        self._costs = defaultdict[int, deque[float]](
            lambda: deque([info.costs.guess_share], _TIMINGS)
        )

    def begin(self, job: Job, first_token: int) -> NgramDrafter:
        # A repeated request sees what it saw the first time, so that it is checked alike.
        earlier, own = [], hash(job.tokens.ids.tobytes())
        for prompt, reply in self._replies.get(job.scope, {}).items():
            if prompt == own:
                break
            earlier.append(reply)
        # A recurrent state is copied before each draft, and a wrong one is partly computed again.
        margin = 3 if self._info.recurrent_pages else 1 if self._is_exact else 1.15
        overhead = margin * self._checking_passes(len(job.tokens.ids))
        drafter = NgramDrafter(
            earlier, job.tokens.ids, job.max_tokens, overhead, self._info.costs.guess_share
        )
        drafter.add(first_token)
        return drafter

    def end(self, job: Job, drafter: NgramDrafter) -> None:
        if self._remember:
            replies = self._replies.setdefault(job.scope, {})
            replies.setdefault(hash(job.tokens.ids.tobytes()), drafter.reply[-_REMEMBERED_TOKENS:])
            while (
                len(replies) > _REMEMBERED_REPLIES
                or sum(map(len, replies.values())) > _REMEMBERED_TOKENS
            ):
                del replies[next(iter(replies))]

    def longest(self, streams: int, unfed_tokens: int) -> int:
        """A stream's share of the guesses that one pass takes."""
        tokens = min(self._info.costs.draft_tokens, self._info.chunk_tokens // 4)
        return min(MAX_DRAFT_TOKENS, tokens // streams - unfed_tokens)

    def draft(self, job: Job, drafter: NgramDrafter, most: int, streams: int) -> list[int]:
        context_tokens, draft = len(job.tokens.ids), []
        passes = self._checking_passes(context_tokens)
        if self._info.costs.overlaps and self._is_exact:
            # Or else every stream of a large batch would follow each faint match.
            drafter.guess_share = self._info.costs.guess_share * streams
        if drafter.copying:
            cost = median(self._costs[context_tokens.bit_length()])
            # Beside other streams, a token's own pass costs only its share.
            draft = drafter.guess(most, cost * streams)
        elif forced := job.reply.forced():
            if not drafter.forced_rows and len(forced) + 1 > passes:
                drafter.forced_rows = len(forced) + 1
            draft = forced[: max(min(most, drafter.forced_rows - 1), 0)]
        worth_it = streams == 1 or self._is_exact or len(draft) >= 2 * passes
        if self._enabled and draft and worth_it:
            return draft
        # Without a draft, a guess that nobody expects to be right gives the same arithmetic.
        checked = drafter.copying or drafter.forced_rows
        return [0] if checked and streams == 1 and lone_tokens_round_apart(self._info) else []

    def time(self, job: Job, rows: int, seconds: float) -> None:
        """Learn from a pass of one stream. Where its length changes the rounding, it may not."""
        context_tokens = len(job.tokens.ids)
        plain_s = self._plain_s[context_tokens.bit_length()]
        if rows == 1:
            plain_s.append(seconds)
        elif plain_s and rows > 4 and not cuts_matter(self._info):
            cost = (seconds / median(plain_s) / self._checking_passes(context_tokens) - 1) / (
                rows - 1
            )
            least = self._info.costs.guess_share / 2
            self._costs[context_tokens.bit_length()].append(min(max(cost, least), 0.3))

    def _checking_passes(self, context_tokens: int) -> float:
        """About how many plain passes the shortest check takes."""
        costs = self._info.costs
        return costs.check_passes + min(context_tokens * costs.check_passes_per_token, 3)
