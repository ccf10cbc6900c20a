"""Diagnosed exchanges as requests to replay: a prompt's keys and sizes, real or pieced together."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, count, pairwise
from typing import NamedTuple

from warmfront.apis.api import Dialect, Provider
from warmfront.apis.exchange import Exchange
from warmfront.apis.table import parse_prompt
from warmfront.cache.catalog import Catalog
from warmfront.cache.effective import as_cached
from warmfront.cache.names import identity
from warmfront.cache.prices import Rates
from warmfront.cache.rules import Rules
from warmfront.cache.usage import Usage
from warmfront.diagnosis.analyser import Analyser
from warmfront.diagnosis.layout.right_order import Layout
from warmfront.diagnosis.lineage.usage import lifetime_s
from warmfront.diagnosis.pricing import rates_of
from warmfront.diagnosis.request import TrackedRequest
from warmfront.diagnosis.results import Cause, Cost, Diagnosis, Miss, Pattern
from warmfront.policy.pings import can_ping
from warmfront.policy.split import Splitter
from warmfront.policy.stabilize import Stabilizer
from warmfront.policy.volatile import VolatileLines
from warmfront.prompt.jsontext import Fields, encode
from warmfront.prompt.keys import key_root, prefix_keys
from warmfront.prompt.model import ONE_HOUR_S, Marker, Prompt, Tier, make_block

REWRITES = ("stabilize", "move_volatile", "split")
"""In the gateway's order."""

_UNTIMED_STEP_S = 1e-6
_UNKNOWN_BLOCK = make_block(Tier.MESSAGES, "user", "text", (), {}, markable=True)
# Without a body, a diagnosis still says how much of the prompt had been sent before.
_CURABLE_CAUSES = (Cause.NO_MARKER, Cause.OUT_OF_LOOKBACK, Cause.CONCURRENT_WRITE)
_CHANGE_CAUSES = (
    Cause.TOOLS_CHANGED,
    Cause.SYSTEM_CHANGED,
    Cause.MESSAGES_CHANGED,
    Cause.SETTINGS_CHANGED,
)
_ORDER_PATTERNS = (Pattern.REORDERED_TOOLS, Pattern.KEY_ORDER)


@dataclass(slots=True, kw_only=True)
class SimulatedRequest:
    diagnosis: Diagnosis
    start_s: float
    answer_delay_s: float
    workspace: str
    """With its provider."""
    conversation: bytes
    rules: Rules
    rates: Rates
    sent: Prompt
    prompt: Prompt
    """As the provider caches it."""
    keys: list[bytes]
    tokens: list[int]
    """Through each block."""
    prompt_tokens: int
    pingable: bool
    has_body: bool = False
    body: Fields | None = None
    given_tokens: int = 0
    """Read thanks to traffic outside the log, and so under every policy that caches."""
    rewritten: "dict[str, SimulatedRequest]" = field(default_factory=dict)
    """The same request after each of `REWRITES` that changes it, and after those before that."""
    is_new: bool = False
    """Of a rewritten one: whether its system prompt has not come before."""


class _Previous(NamedTuple):
    """A conversation's last request without a body."""

    key: bytes
    start_s: float
    ttl_s: int
    tokens: int
    was_cached: bool


def replayed(diagnosis: Diagnosis) -> tuple[Usage, Cost | None]:
    """A simulation is an estimate throughout, so here a prediction stands in for a missing bill."""
    if diagnosis.billed is None and diagnosis.predicted:
        return diagnosis.predicted
    return diagnosis.usage, diagnosis.cost


class Requests:
    """For the exchanges of one cache, in time order."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._analyser = Analyser(catalog, excerpts=False, hindsight=True)
        self._now_s = 0.0
        self._tokens: dict[bytes, int] = {}
        self._previous: dict[bytes, _Previous] = {}
        self._new_keys = (b"%d" % number for number in count())
        self._stabilizer, self._volatile, self._splitter = Stabilizer(), VolatileLines(), Splitter()

    def finish(self) -> list[Layout]:
        return self._analyser.finish()

    def diagnose(self, row: Exchange | Diagnosis) -> tuple[Diagnosis, SimulatedRequest | None]:
        """There is no request to replay for a ping, a failure, or a model with no known price."""
        if isinstance(row, Exchange):
            (diagnosis, tracked), scope = self._analyser.trace(row), row.scope
            rates = rates_of(row, replayed(diagnosis)[0], self._catalog)
        else:
            diagnosis, tracked, scope = row, None, (row.provider, row.workspace)
            rates = self._catalog.rates(
                row.provider, row.model, row.start_s, replayed(row)[0].prompt_tokens
            )
        if rates is None or diagnosis.ping or not (diagnosis.billed or diagnosis.predicted):
            return diagnosis, None
        request = self._outline(diagnosis, scope, rates)
        if tracked and tracked.keys and isinstance(row, Exchange) and row.request is not None:
            self._fill_in(request, tracked, row.request)
        else:
            self._piece_together(request)
        return diagnosis, request

    def _outline(
        self, diagnosis: Diagnosis, scope: tuple[str, str], rates: Rates
    ) -> SimulatedRequest:
        start_s, first_token_s = diagnosis.start_s, diagnosis.first_token_s
        self._now_s = (
            self._now_s + _UNTIMED_STEP_S if start_s is None else max(self._now_s, start_s)
        )
        rules = self._catalog.rules(diagnosis.rules_name, diagnosis.model)
        dialect = Dialect.OPENAI_RESPONSES if rules.automatic else Dialect.MESSAGES
        empty, root = (
            Prompt(dialect, diagnosis.model, (), ()),
            key_root(*scope, identity(diagnosis.model)),
        )
        return SimulatedRequest(
            diagnosis=diagnosis,
            start_s=self._now_s,
            answer_delay_s=max(0, first_token_s - start_s) if start_s and first_token_s else 0,
            workspace=repr(scope),
            conversation=encode([root, diagnosis.conversation]),
            rules=rules,
            rates=rates,
            sent=empty,
            prompt=empty,
            keys=[],
            tokens=[],
            prompt_tokens=replayed(diagnosis)[0].prompt_tokens,
            pingable=start_s is not None and diagnosis.provider is not Provider.BEDROCK,
        )

    def _fill_in(self, request: SimulatedRequest, tracked: TrackedRequest, body: Fields) -> None:
        request.sent, request.prompt, request.keys = tracked.sent, tracked.prompt, tracked.keys
        request.has_body, request.body, dialect = True, body, tracked.sent.dialect
        # A prefix keeps the size that it first had, so that what is read was also written.
        known, through = self._tokens, tracked.sizes.through
        sizes = (
            known.get(key) or known.setdefault(key, through(at))
            for at, key in enumerate(tracked.keys)
        )
        request.tokens = [min(size, request.prompt_tokens) for size in accumulate(sizes, max)]
        request.pingable &= can_ping(body, dialect)
        latest, scope = request, request.workspace
        for name in REWRITES:
            if name == "stabilize":
                new = self._stabilizer.restore(body, dialect, scope)
            elif name == "move_volatile":
                # What is moved goes behind every marker, so it is only a part of the total.
                new = self._volatile.lift(body, latest.sent, scope)[0]
            else:
                new = self._splitter.split(body, latest.sent, request.rules, scope)
            if new is not body:
                latest = request.rewritten[name] = self._rewritten(latest, new, tracked.root)
                body = new

    def _rewritten(
        self, old: SimulatedRequest, body: Fields, root: Sequence[str]
    ) -> SimulatedRequest:
        """A block keeps its size, and new ones share by their bytes what they replace."""
        sent = parse_prompt(body, old.sent.dialect)
        prompt = as_cached(sent, old.rules)
        keys, kept = prefix_keys(prompt, root), {block.digest for block in prompt.blocks}
        own = [after - before for before, after in pairwise([0, *old.tokens])]
        blocks = list(zip(old.prompt.blocks, own, strict=True))
        gone = [(block.size_bytes, tokens) for block, tokens in blocks if block.digest not in kept]
        per_byte = sum(each[1] for each in gone) / max(1, sum(each[0] for each in gone))
        sizes = {block.digest: tokens for block, tokens in blocks}
        ends = accumulate(
            sizes.get(b.digest, round(b.size_bytes * per_byte)) for b in prompt.blocks
        )
        system = [k for k, b in zip(keys, prompt.blocks, strict=True) if b.tier is Tier.SYSTEM]
        is_new = not system or system[0] not in self._tokens
        known = map(self._tokens.setdefault, keys, ends)
        tokens = [min(size, old.prompt_tokens) for size in accumulate(known, max)]
        changed = replace(old, sent=sent, prompt=prompt, keys=keys, tokens=tokens, body=body)
        return replace(changed, rewritten={}, is_new=is_new)

    def _piece_together(self, request: SimulatedRequest) -> None:
        """Make up a prompt of two blocks: what the conversation had left, and what is new."""
        diagnosis, previous = request.diagnosis, self._previous.get(request.conversation)
        usage, miss, key = replayed(diagnosis)[0], diagnosis.miss, next(self._new_keys)
        read, size = usage.read_tokens, usage.cached_tokens or usage.prompt_tokens
        left, reusable = previous.key if previous else b"", 0
        if miss and _is_curable(miss, request.rules):
            # Without a conversation, it is a start that requests share, known by where it ends.
            left = left or encode([request.workspace, diagnosis.model, miss.path])
            reusable = min(read + miss.lost_tokens, usage.prompt_tokens)
        elif previous is None:
            request.given_tokens = read
        elif miss and miss.cause in _CHANGE_CAUSES:
            reusable = read
        elif request.start_s - previous.start_s >= previous.ttl_s and read < previous.tokens:
            reusable, request.given_tokens = previous.tokens if size >= previous.tokens else 0, read
        elif read or previous.was_cached or diagnosis.markers is not None:
            reusable = read
        elif size >= previous.tokens:
            reusable = previous.tokens
        ttl_s = lifetime_s(usage, previous.ttl_s if previous else None, request.rules)
        long = ttl_s > request.rules.short_ttl_s
        if (
            previous
            and miss
            and miss.cause is Cause.TOOLS_CHANGED
            and miss.pattern in _ORDER_PATTERNS
        ):
            stable = request.rewritten["stabilize"] = replace(request, rewritten={})
            restored = min(read + miss.lost_tokens, size - 1)
            _set_blocks(stable, {left: restored, key: size}, long)
        ends = {left: reusable} if reusable else {}
        _set_blocks(request, ends if 0 < size <= reusable else {**ends, key: size}, long)
        self._previous[request.conversation] = _Previous(
            request.keys[-1], request.start_s, ttl_s, size, usage.cached_tokens > 0
        )


def _is_curable(miss: Miss, rules: Rules) -> bool:
    """In OpenAI's dialects no marker can end the tools, `instructions` or an `input` string."""
    path = miss.path or ""
    unmarkable = path in ("instructions", "input") or (rules.automatic and path.startswith("tools"))
    return miss.cause in _CURABLE_CAUSES and not (miss.cause is Cause.NO_MARKER and unmarkable)


def _set_blocks(request: SimulatedRequest, ends: dict[bytes, int], long: bool) -> None:
    """`ends` gives each block's key, and the tokens through it."""
    request.keys, request.tokens = list(ends), list(ends.values())
    # The long lifetime can only be the client's own choice, which the gateway would respect.
    markers = (Marker(len(ends) - 1, ONE_HOUR_S, ()),) * long
    blocks = (_UNKNOWN_BLOCK,) * len(ends)
    request.sent = replace(request.sent, blocks=blocks, markers=markers, marker_slots=len(markers))
    request.prompt = as_cached(request.sent, request.rules)
