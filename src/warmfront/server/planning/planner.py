"""Turns a request into a job: its tokens, what it may read, and what it asks to write."""

from collections.abc import Callable, Mapping, Sequence
from datetime import date
from hashlib import sha256
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmfront.apis.anthropic.request import parse_messages
from warmfront.apis.api import Provider
from warmfront.apis.errors import ApiError
from warmfront.cache.lookup import Prefix, Query, Write, in_reach, step_ends
from warmfront.cache.rules import Rules
from warmfront.chat.base import ChatFormat, Rendering
from warmfront.engine.base import EngineInfo
from warmfront.engine.choice import Choice
from warmfront.engine.images import PlacedImage, place_images
from warmfront.prompt.jsontext import encode
from warmfront.prompt.keys import key_root, prefix_keys
from warmfront.prompt.model import Prompt, Tier
from warmfront.server.cuts import coarse_step_tokens
from warmfront.server.jobs import Job, JobEvent, Tokens
from warmfront.server.planning.days import CachedDays
from warmfront.server.planning.request import CheckedRequest, replies_to
from warmfront.server.planning.tokenizing import SpanCache
from warmfront.server.scheduling.next_turns import LEAST_TOKENS
from warmfront.server.side_stores import SideStores


class _Caching(NamedTuple):
    tokens: Tokens
    candidates: Sequence[Prefix]
    writes: Sequence[Write]
    rules: Rules
    likely_ends: Sequence[int]
    aliases: Sequence[bytes] = ()
    images: Sequence[PlacedImage] = ()


class Planner:
    """Any thread may use it."""

    def __init__(
        self,
        chat: ChatFormat,
        model: str,
        context_tokens: int,
        rules: Mapping[Provider, Rules],
        days: CachedDays,
        engine: EngineInfo | None = None,
        side_stores: SideStores = SideStores(),  # noqa: B008 (it is immutable)
    ) -> None:
        self._coarse_step_tokens = coarse_step_tokens(engine) if engine else None
        """If set, automatic entries end only at such steps and at the ends of blocks."""
        self.chat = chat
        self._model = model
        self._context_tokens = context_tokens
        self._rules = rules[Provider.ANTHROPIC]
        self._automatic_rules = rules[Provider.OPENAI]
        self._strict = side_stores.strict
        self._spans = SpanCache(side_stores.spans_bytes)
        self._days = days
        self._recurrent = bool(engine and engine.recurrent_pages)

    def job(
        self, checked: CheckedRequest, workspace: str, notify: Callable[[Sequence[JobEvent]], None]
    ) -> Job:
        if self.chat.prints_date:
            plans = {day: self._caching(checked, workspace, day) for day in self._days.candidates()}
            day, caching = max(plans.items(), key=lambda plan: self._live_blocks(plan[1]))
        else:
            day, caching = None, self._caching(checked, workspace, None)
        return self._job(checked, workspace, notify, caching, day)

    def raw_job(
        self,
        checked: CheckedRequest,
        raw: str | list[int],
        workspace: str,
        notify: Callable[[Sequence[JobEvent]], None],
    ) -> Job:
        """For one of `raw_prompts`. Scoring a prompt takes all its logits, so it reads no entry."""
        vocabulary = self.chat.vocabulary
        ids = self.raw_ids(raw, add_bos=checked.adds_bos) if isinstance(raw, str) else raw
        if not ids or not 0 <= min(ids) <= max(ids) < vocabulary.size:
            raise ApiError(
                400, f"prompt: give at least one token, with ids below {vocabulary.size}"
            )
        if len(ids) > self._context_tokens:
            raise self._too_long(str(len(ids)))
        tokens = Tokens(np.array(ids, np.int32), np.array([len(ids)], np.int32))
        caching = self._automatically(checked, workspace, tokens, [0], [])
        scoring = None
        if checked.echoes and checked.options.top_logprobs is not None:
            scoring = Choice(vocabulary=vocabulary.size, top_logprobs=checked.options.top_logprobs)
            caching = caching._replace(candidates=())
        return self._job(checked, workspace, notify, caching, None, scoring)

    def raw_ids(self, text: str, *, add_bos: bool) -> list[int]:
        self._refuse_huge(len(text) // self.chat.vocabulary.longest_token_chars)
        return self.chat.vocabulary.encode_raw(text, add_bos=add_bos)

    def _job(
        self,
        checked: CheckedRequest,
        workspace: str,
        notify: Callable[[Sequence[JobEvent]], None],
        caching: _Caching,
        day: date | None,
        scoring: Choice | None = None,
    ) -> Job:
        prompt_tokens = len(caching.tokens.ids)
        if prompt_tokens > self._context_tokens:
            raise self._too_long(str(prompt_tokens))
        # The last token of a reply is never fed back, so a full context can still give one.
        room = max(1, self._context_tokens - prompt_tokens)
        reply, *siblings = replies_to(
            self.chat, checked.prompt, checked.options, caching.tokens.ids, checked.choices
        )
        # An echo alone still needs the prompt's last row, and so a token that is thrown away.
        wanted = max(checked.max_tokens or 0, 1) if checked.echoes else checked.max_tokens
        job = Job(
            workspace=workspace,
            cache_key=checked.automatic_key or "",
            day=day,
            **caching._asdict(),
            reply=reply,
            siblings=siblings,
            scoring=scoring,
            max_tokens=room if wanted is None else min(wanted, room),
            notify=notify,
        )
        if day:
            self._keep_day(day, caching)
        return job

    def prompt_ids(self, checked: CheckedRequest) -> list[int]:
        rendering = self.chat.render(
            checked.prompt, checked.options, day=self._days.candidates()[0]
        )
        self._refuse_huge(rendering.min_tokens)
        return [token for span in rendering.tokenize() for token in span]

    def next_turn(
        self, checked: CheckedRequest, job: Job, content: list[dict[str, Any]]
    ) -> Tokens | None:
        """How the next turn will begin, unless the markers show that there will be none."""
        automatic, blocks = checked.automatic_key is not None, checked.prompt.blocks
        marks_a_document = job.writes and job.writes[-1].prefix.block < len(blocks) - 1
        first_turn = all(block.role != "assistant" for block in blocks)
        # An image may have to be encoded again, which is no work for idle time.
        if self._strict or job.images or checked.raw_prompts or checked.choices > 1:
            return None
        if not content or (marks_a_document and first_turn and not automatic):
            return None
        turns = [{"role": "assistant", "content": content}, {"role": "user", "content": "."}]
        prompt = parse_messages({**checked.body, "messages": [*checked.body["messages"], *turns]})
        rendering = self.chat.render(prompt, checked.options, day=job.day)
        ids, cuts = self._spans.tokenize(job.workspace, rendering)
        ids, cuts = ids[: cuts[-2]], cuts[:-1]
        if not len(job.tokens.ids) + LEAST_TOKENS <= len(ids) <= self._context_tokens:
            return None
        return Tokens(ids, self._automatic_cuts(len(ids), cuts) if automatic else cuts)

    def _caching(self, checked: CheckedRequest, workspace: str, day: date | None) -> _Caching:
        rendering = self.chat.render(checked.prompt, checked.options, day=day)
        if rendering.min_tokens > self._context_tokens:
            raise self._too_long(f"at least {rendering.min_tokens}")
        tokens = self._spans.tokenize(workspace, rendering)
        images = place_images(rendering.images, tokens.ids)
        if checked.automatic_key is None:
            caching = self._at_markers(checked, workspace, rendering, tokens)
        else:
            caching = self._automatically(
                checked, workspace, tokens, _likely_ends(checked.prompt), images
            )
        return caching._replace(images=images)

    def _live_blocks(self, caching: _Caching) -> int:
        """Blocks or steps, because one day's date may take more tokens than another's."""
        hit = self._days.longest_live(caching.candidates)
        return hit.block + 1 if hit else 0

    def _keep_day(self, day: date, caching: _Caching) -> None:
        if hit := self._days.longest_live(caching.candidates):
            self._days.note([hit.key], day)
        self._days.note(caching.aliases, day, caching.rules.short_ttl_s)
        for write in caching.writes:
            self._days.note([write.prefix.key], day, write.ttl_s)

    def _at_markers(
        self, checked: CheckedRequest, workspace: str, rendering: Rendering, tokens: Tokens
    ) -> _Caching:
        prompt, rules = checked.prompt, self._rules
        # A template may put later blocks before earlier ones. The rendered text is part of the
        # key, so that a hit always means equal tokens.
        block_keys = prefix_keys(prompt, key_root("", workspace, self._model))
        keys = [sha256(a + b).digest() for a, b in zip(block_keys, rendering.digests, strict=True)]
        query = Query(prompt, keys, tokens.cuts.tolist().__getitem__, len(tokens.ids), rules)
        candidates = list(map(query.prefix, in_reach(prompt, rules)))
        ends = tokens.cuts[_likely_ends(prompt)].tolist()
        return _Caching(tokens, candidates, query.plan(None).writes, rules, ends)

    def _automatically(
        self,
        checked: CheckedRequest,
        workspace: str,
        tokens: Tokens,
        likely_ends: list[int],
        images: Sequence[PlacedImage],
    ) -> _Caching:
        """One entry at the last whole step, which also answers for every earlier step.

        A recurrent model's entry answers only for its own end, so it gets several.
        """
        ids, block_ends = tokens
        # A reply needs the last token's logits, and a recurrent state cannot step back for them.
        cuts = self._automatic_cuts(len(ids) - self._recurrent, block_ends)
        for placed in images:
            # A hit that ended within an image would have to encode it again.
            cuts = cuts[(cuts <= placed.start) | (cuts >= placed.stop)]
            if placed.stop >= self._automatic_rules.min_tokens:
                cuts = np.union1d(cuts, np.int32(placed.stop))
        root = [*key_root("", workspace, self._model), checked.automatic_key]
        running = sha256(b"warmfront-steps-v1" + encode(root))
        prefixes: list[Prefix] = []
        for index, stop in enumerate(cuts.tolist()):
            running.update(ids[prefixes[-1].tokens if prefixes else 0 : stop].tobytes())
            prefixes.append(Prefix(index, running.digest(), stop))
        written, rules = prefixes[-1:], self._automatic_rules
        if self._coarse_step_tokens and (steps := step_ends(len(ids), rules)):
            # The shortest that holds all that the rules promise.
            written = [prefix for prefix in prefixes if prefix.tokens >= steps[-1]][:1] or written
        if self._recurrent:
            ends = {min(end, len(ids) - 1) for end in block_ends[likely_ends].tolist()}
            written = [prefix for prefix in prefixes if prefix.tokens in ends]
        return _Caching(
            Tokens(ids, cuts),
            prefixes[::-1],
            [
                Write(prefix, rules.long_ttl_s if checked.long_retention else rules.short_ttl_s)
                for prefix in written
            ],
            rules,
            (),
            [prefix.key for prefix in prefixes[: written[-1].block]] if written else [],
        )

    def _automatic_cuts(self, tokens: int, block_ends: NDArray[np.int32]) -> NDArray[np.int32]:
        steps = np.array(step_ends(tokens, self._automatic_rules), np.int32)
        if self._coarse_step_tokens:
            steps = steps[steps % self._coarse_step_tokens == 0]
        elif not self._recurrent:
            return steps
        ends = np.minimum(block_ends, tokens)
        return np.union1d(steps, ends[ends >= self._automatic_rules.min_tokens])

    def _refuse_huge(self, least_tokens: int) -> None:
        """Callers count a prompt to learn whether it fits, so one that does not is counted too."""
        if least_tokens > 4 * self._context_tokens:
            raise self._too_long(f"at least {least_tokens}")

    def _too_long(self, tokens: str) -> ApiError:
        message = f"prompt is too long: {tokens} tokens > {self._context_tokens} maximum"
        return ApiError(400, message, code="context_length_exceeded")


def _likely_ends(prompt: Prompt) -> list[int]:
    """The blocks that later prompts are most likely to continue from.

    They are the last of the system text, and the last two that the model did not write: a document
    and a question, or the previous turn and this one.
    """
    system = [at for at, block in enumerate(prompt.blocks) if block.tier < Tier.MESSAGES]
    asked = [at for at, block in enumerate(prompt.blocks) if block.role != "assistant"]
    return system[-1:] + asked[-2:]
