"""Logged exchanges as calls to replay: a prompt's keys and sizes, real or pieced together."""

from collections import Counter
from dataclasses import dataclass, replace
from itertools import count, pairwise

from warmfront.apis.exchange import Exchange, Provider
from warmfront.apis.parts import Memo
from warmfront.cache.catalog import Catalog
from warmfront.cache.effective import as_cached
from warmfront.cache.names import undated
from warmfront.cache.prices import Rates
from warmfront.cache.rules import Rules
from warmfront.cache.usage import Usage
from warmfront.cache.validation import rejections
from warmfront.diagnosis.evidence import billed_usage, prompt_of
from warmfront.diagnosis.lineage.references import creates_cache, stored_hours
from warmfront.diagnosis.pricing import rates_of, storage_cost
from warmfront.diagnosis.results import Cause, Cost, Diagnosis, Pattern
from warmfront.policy.pings import can_ping
from warmfront.policy.stabilize import Stabilizer
from warmfront.prompt.keys import prefix_keys
from warmfront.prompt.model import (
    Dialect,
    Feature,
    Marker,
    Prompt,
    PromptError,
    Tier,
    estimate_tokens,
    make_block,
)

_UNTIMED_STEP_S = 1e-6
_UNKNOWN_BLOCK = make_block(Tier.MESSAGES, "user", "text", (), {}, markable=True)
# A ledger keeps no bodies, but its diagnoses say how much of each prompt had been sent before.
_CURABLE_CAUSES = (Cause.NO_MARKER, Cause.OUT_OF_LOOKBACK, Cause.CONCURRENT_WRITE)
_CHANGE_CAUSES = (
    Cause.TOOLS_CHANGED,
    Cause.SYSTEM_CHANGED,
    Cause.MESSAGES_CHANGED,
    Cause.SETTINGS_CHANGED,
)
_ORDER_PATTERNS = (Pattern.REORDERED_TOOLS, Pattern.KEY_ORDER)


@dataclass(slots=True, kw_only=True)
class Call:
    start_s: float
    answer_delay_s: float
    timed: bool
    workspace: str
    rules: Rules
    rates: Rates
    billed: Usage | None
    stop_reason: str | None
    prompt: Prompt
    keys: list[bytes]
    tokens: list[int]
    """Through each block."""
    prompt_tokens: int
    pingable: bool
    has_body: bool
    conversation: bytes | None = None
    """Given only without a body, where the keys cannot tell."""
    given_tokens: int = 0
    """Read thanks to traffic outside the log, and so under every policy that caches."""
    cost: Cost | None = None
    """As the ledger has it, or of a new explicit cache, whose tokens do not tell its cost."""
    stabilized: "Call | None" = None
    """The same call with its tools in their earlier order, if that differs."""


@dataclass(slots=True)
class _Chain:
    """The last request of a conversation that is known by its usage alone."""

    key: bytes
    start_s: float
    ttl_s: int
    tokens: int
    was_cached: bool


class CallMaker:
    """For the exchanges of one cache, in time order."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self.unpriced: Counter[str] = Counter()
        self._now_s = 0.0
        self._tokens: dict[bytes, int] = {}
        self._chains: dict[bytes, _Chain] = {}
        self._chains_by_size: dict[tuple[bytes, int], _Chain] = {}
        self._new_keys = (b"%d" % number for number in count())
        self._stabilizer = Stabilizer()
        self._memo = Memo()

    def make(self, row: Exchange | Diagnosis) -> Call | None:
        """None for a request that was not served, and for a model with no known price."""
        exchange = row if isinstance(row, Exchange) else _without_bodies(row)
        rules = self._catalog.rules(exchange.provider, exchange.model)
        sent = self._parse(exchange)
        usage, prompt = billed_usage(exchange, sent, rules), _whole(sent, exchange, rules)
        if usage is None and (sent is None or any(rejections(sent, rules))):
            return None
        start_s = exchange.start_s
        self._now_s = (
            self._now_s + _UNTIMED_STEP_S if start_s is None else max(self._now_s, start_s)
        )
        keys = prefix_keys(prompt, workspace=exchange.workspace) if prompt else []
        tokens = self._sizes(prompt, keys, usage) if prompt else []
        total = usage.prompt_tokens if usage else tokens[-1] if tokens else 0
        rates = rates_of(exchange, Usage(total), self._catalog)
        if rates is None:
            self.unpriced[exchange.model] += 1
            return None
        first_token_s = exchange.first_token_s
        dialect = Dialect.OPENAI_RESPONSES if rules.automatic else Dialect.MESSAGES
        call = Call(
            start_s=self._now_s,
            answer_delay_s=max(0, first_token_s - start_s) if start_s and first_token_s else 0,
            timed=start_s is not None,
            workspace=exchange.workspace,
            rules=rules,
            rates=rates,
            billed=usage,
            stop_reason=exchange.stop_reason,
            prompt=prompt or Prompt(dialect, exchange.model, (), ()),
            keys=keys,
            tokens=tokens,
            prompt_tokens=total,
            pingable=start_s is not None and exchange.provider is not Provider.BEDROCK,
            has_body=prompt is not None,
        )
        if isinstance(row, Diagnosis):
            call.cost = row.cost
        elif creates_cache(exchange):
            call.cost = storage_cost(Usage(total), stored_hours(exchange), rates)
        if prompt is None:
            self._piece_together(call, exchange, row if isinstance(row, Diagnosis) else None)
        elif exchange.request is not None:
            call.pingable &= can_ping(exchange.request, prompt.dialect)
            body = self._stabilizer.restore(exchange.request, prompt.dialect, call.workspace)
            if body is not exchange.request and (
                stable := _whole(self._parse(replace(exchange, request=body)), exchange, rules)
            ):
                keys = prefix_keys(stable, workspace=call.workspace)
                call.stabilized = replace(call, prompt=stable, keys=keys)
        return call

    def _parse(self, exchange: Exchange) -> Prompt | None:
        try:
            return prompt_of(exchange, self._memo)
        except PromptError:
            return None

    def _sizes(self, prompt: Prompt, keys: list[bytes], usage: Usage | None) -> list[int]:
        """Estimates, stretched to meet the bill. A prefix keeps the size that it first had."""
        estimates = estimate_tokens(prompt)
        sizes = []
        for key in keys:
            if key not in self._tokens:
                break
            sizes.append(self._tokens[key])
        last = len(keys) - 1
        anchors = [(len(sizes) - 1, sizes[-1] if sizes else 0)]
        if usage is None:
            known_estimate = estimates[len(sizes) - 1] if sizes else 0
            anchors.append((last, anchors[0][1] + estimates[last] - known_estimate))
        else:
            cached = usage.read_tokens + usage.written_tokens
            if cached and prompt.markers and prompt.markers[-1].block >= len(sizes):
                anchors.append((prompt.markers[-1].block, cached))
            anchors.append((last, usage.prompt_tokens))
        for (low, low_tokens), (high, high_tokens) in pairwise(anchors):
            base = estimates[low] if low >= 0 else 0
            scale = max(0, high_tokens - low_tokens) / max(1, estimates[high] - base)
            floor = sizes[-1] if sizes else 0
            sizes += [
                floor + round((size - base) * scale) for size in estimates[low + 1 : high + 1]
            ]
        self._tokens.update(zip(keys, sizes, strict=True))
        return [min(size, usage.prompt_tokens) for size in sizes] if usage else sizes

    def _piece_together(self, call: Call, exchange: Exchange, diagnosis: Diagnosis | None) -> None:
        """Make up a prompt of two blocks: what an earlier request left, and what is new."""
        name = repr((exchange.workspace, exchange.model, exchange.conversation or exchange.file))
        call.conversation = name.encode()
        usage, chain = call.billed or Usage(), self._chains.get(call.conversation)
        read, key = usage.read_tokens, next(self._new_keys)
        # With no id, a line continues the one whose size it reads, or else the line before it.
        nameless = not exchange.conversation and diagnosis is None
        source = self._chains_by_size.get((call.conversation, read))
        if source and call.start_s - source.start_s < source.ttl_s:
            chain = source
        cached = read + usage.written_tokens
        size, reusable = cached or usage.prompt_tokens, 0
        left, miss = chain.key if chain else b"", diagnosis.miss if diagnosis else None
        if miss and miss.cause in _CURABLE_CAUSES:
            # Without a conversation, it is a start that requests share, known by where it ends.
            left = left or repr((exchange.workspace, exchange.model, miss.path)).encode()
            reusable = min(read + miss.lost_tokens, usage.prompt_tokens)
        elif chain is None:
            call.given_tokens = read
        elif miss and miss.cause in _CHANGE_CAUSES:
            reusable = read
        elif call.start_s - chain.start_s >= chain.ttl_s and read < chain.tokens:
            reusable, call.given_tokens = (chain.tokens if size >= chain.tokens else 0), read
        elif read or chain.was_cached or (diagnosis and diagnosis.markers is not None):
            reusable = read
        elif exchange.conversation and size >= chain.tokens:
            reusable = chain.tokens
        ttl_s = call.rules.short_ttl_s
        if usage.long_write_tokens and not usage.short_write_tokens:
            ttl_s = call.rules.long_ttl_s
        elif chain and not usage.written_tokens:
            ttl_s = chain.ttl_s
        if chain and miss and miss.cause is Cause.TOOLS_CHANGED and miss.pattern in _ORDER_PATTERNS:
            call.stabilized = replace(call)
            restored = min(read + miss.lost_tokens, size - 1)
            _set_blocks(call.stabilized, {left: restored, key: size}, ttl_s)
        ends = {left: reusable} if reusable else {}
        _set_blocks(call, ends if 0 < size <= reusable else {**ends, key: size}, ttl_s)
        chain = _Chain(call.keys[-1], call.start_s, ttl_s, size, cached > 0)
        self._chains[call.conversation] = chain
        if nameless and cached:
            self._chains_by_size[call.conversation, cached] = chain


def _whole(prompt: Prompt | None, exchange: Exchange, rules: Rules) -> Prompt | None:
    """The prompt as it is cached. None unless the body holds all of it."""
    if prompt is None or not prompt.blocks or Feature.HELD_HISTORY in prompt.features:
        return None
    return as_cached(replace(prompt, model=undated(prompt.model or exchange.model)), rules)


def _set_blocks(call: Call, ends: dict[bytes, int], ttl_s: int) -> None:
    """`ends` gives each block's key, and the tokens through it."""
    call.keys, call.tokens = list(ends), list(ends.values())
    # The long lifetime can only be the client's own choice, which the gateway would respect.
    markers = (Marker(len(ends) - 1, ttl_s, ()),) * (ttl_s > call.rules.short_ttl_s)
    blocks = (_UNKNOWN_BLOCK,) * len(ends)
    call.prompt = replace(call.prompt, blocks=blocks, markers=markers, marker_slots=len(markers))


def _without_bodies(row: Diagnosis) -> Exchange:
    return Exchange(
        provider=row.provider,
        model=row.model,
        file=row.file,
        start_s=row.start_s,
        first_token_s=row.first_token_s,
        workspace=row.workspace,
        conversation=row.conversation,
        usage=row.usage,
        stop_reason=row.stop_reason,
    )
