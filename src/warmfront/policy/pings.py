"""Keep-alive requests: which bodies allow one, when the next is due, and what they have earned."""

import heapq
from dataclasses import dataclass
from typing import Any

from warmfront.apis.anthropic.prewarm import prewarm_clash
from warmfront.apis.api import Dialect
from warmfront.apis.table import APIS
from warmfront.cache.prices import Rates
from warmfront.policy.pauses import PauseKind, Stakes, ping_interval_s

MAX_HELD_BYTES = 64_000_000
_MAX_WATCHED = 10_000
# With these the provider keeps or rewrites history, spends a token or may bill another model, so
# sending the body again is not harmless.
_STATEFUL_FIELDS = (
    "background",
    "conversation",
    "fallback_credit_token",
    "fallbacks",
    "previous_response_id",
    "resumption",
    "thread",
)


def can_ping(body: dict[str, Any], dialect: str) -> bool:
    """Whether the provider will read this prompt without answering it."""
    if any(body.get(field) for field in _STATEFUL_FIELDS) or _compacts(body):
        return False
    if dialect != Dialect.MESSAGES:
        return APIS[dialect].ping_body is not None
    # `output_format` is the older spelling of `output_config.format`.
    return not (prewarm_clash(ping_body(body, dialect)) or body.get("output_format"))


def ping_body(body: dict[str, Any], dialect: str) -> dict[str, Any]:
    """The same prompt and settings, asking for no output."""
    as_ping = APIS[dialect].ping_body
    assert as_ping is not None, "ask `can_ping` first"
    return as_ping(body)


def _compacts(body: dict[str, Any]) -> bool:
    """A summary would be generated and billed, whatever the limit on output."""
    return body.get("compaction") is not None or "compact" in str(body.get("context_management"))


@dataclass(slots=True, eq=False)
class Ping:
    """A prefix that may be kept warm."""

    workspace: str
    key: bytes
    tokens: int
    prompt_tokens: int
    ttl_s: int
    rates: Rates
    write_usd: float
    """For each token, at this lifetime."""
    reserve_usd: float
    """The most that one ping can cost: a miss, which writes everything again."""
    kind: PauseKind
    request_s: float
    used_s: float
    """When the request, or the last ping, started."""
    payload: Any
    payload_bytes: int
    sent: int = 0

    @property
    def due_s(self) -> float:
        return self.used_s + ping_interval_s(self.ttl_s)

    @property
    def stakes(self) -> Stakes:
        read_usd = self.tokens * self.rates.read
        rest_usd = (self.prompt_tokens - self.tokens) * self.rates.input
        return Stakes(read_usd + rest_usd, self.tokens * self.write_usd - read_usd)


@dataclass(slots=True)
class PingAccount:
    pings: int = 0
    missed: int = 0
    spent_usd: float = 0.0
    saved_usd: float = 0.0
    """The writes that real requests would have paid, less the reads that they paid instead."""

    @property
    def profit_usd(self) -> float:
        return self.saved_usd - self.spent_usd


class Watchlist:
    """The prefixes that may get a ping, with their payloads, the oldest leaving when it is full."""

    def __init__(self) -> None:
        self._by_key: dict[bytes, Ping] = {}
        self._held_bytes = 0
        # By key rather than by object, so that a payload is let go with its watch.
        self._schedule: list[tuple[float, int, bytes]] = []
        self._tickets: dict[bytes, int] = {}
        self._last_ticket = 0

    @property
    def next_due_s(self) -> float | None:
        return self._schedule[0][0] if self._schedule else None

    def watch(self, ping: Ping) -> None:
        self.take([ping.key])
        self._by_key[ping.key] = ping
        self._held_bytes += ping.payload_bytes
        self.schedule(ping, ping.due_s)
        while self._held_bytes > MAX_HELD_BYTES or len(self._by_key) > _MAX_WATCHED:
            self.take([next(iter(self._by_key))])

    def schedule(self, ping: Ping, due_s: float) -> None:
        if self.holds(ping):
            self._tickets[ping.key] = self._last_ticket = ticket = self._last_ticket + 1
            heapq.heappush(self._schedule, (due_s, ticket, ping.key))
        if len(self._schedule) > 2 * _MAX_WATCHED:
            self._schedule = sorted(i for i in self._schedule if self._tickets.get(i[2]) == i[1])

    def retire(self, ping: Ping, until_s: float) -> None:
        self._held_bytes -= ping.payload_bytes
        ping.payload, ping.payload_bytes = None, 0
        self.schedule(ping, until_s)

    def holds(self, ping: Ping) -> bool:
        return self._by_key.get(ping.key) is ping

    def take(self, keys: list[bytes]) -> list[Ping]:
        taken = [self._by_key.pop(key) for key in self._by_key.keys() & keys]
        for ping in taken:
            self._held_bytes -= ping.payload_bytes
            del self._tickets[ping.key]
        return taken

    def pop_due(self, now_s: float) -> list[Ping]:
        due = []
        while self._schedule and self._schedule[0][0] <= now_s:
            _, ticket, key = heapq.heappop(self._schedule)
            if self._tickets.get(key) == ticket:
                due.append(self._by_key[key])
        return due
