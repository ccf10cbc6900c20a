"""Choose among pings, the long lifetime and doing nothing, from past pauses and prices."""

import math
from typing import Any

from warmfront.cache.usage import Usage
from warmfront.policy.arrival import Arrival, Decision
from warmfront.policy.history import History
from warmfront.policy.pauses import PauseKind, Pauses, Stakes
from warmfront.policy.pings import Ping, PingAccount, Watchlist

_TOOL_STOP_REASONS = ("tool_use", "tool_calls", "pause_turn", None)
_COSTLY_LIFETIMES = 3
"""A pause of this many would have taken as many pings."""
_ENOUGH_PAUSES = 50


class KeepWarm:
    def __init__(self) -> None:
        self.watchlist = Watchlist()
        self.account = PingAccount()
        self.pauses = Pauses()
        """Of all workspaces. They speak for one that has shown few of its own."""

    def resume(
        self, history: History, keys: list[bytes], conversation: bytes | None, now_s: float
    ) -> Ping | None:
        """End the pauses of these prefixes. Returns the longest that only pings have kept alive."""
        for pauses in (history.pauses, self.pauses):
            pauses.end(keys, now_s)
        rescued = [
            ping
            for ping in self.watchlist.take(keys)
            if ping.request_s + ping.ttl_s <= now_s < ping.used_s + ping.ttl_s
        ]
        # After a change of tools or an edit, nothing will come back for the old prefix.
        if conversation and (left := history.paused_keys.get(conversation)):
            for pauses in (history.pauses, self.pauses):
                pauses.end([left], now_s, returned=False)
            self.watchlist.take([left])
        return max(rescued, key=lambda ping: ping.tokens, default=None)

    def credit(self, decision: Decision, usage: Usage) -> float:
        ping = decision.arrival.pinged
        saved_usd = ping.stakes.rescue if ping and usage.read_back(ping.tokens) else 0.0
        self.account.saved_usd += saved_usd
        return saved_usd

    def lifetime_s(self, history: History, arrival: Arrival, hit: int | None, now_s: float) -> int:
        rules, rates = arrival.rules, arrival.rates
        if rates is None or not rules.takes_long_ttl:
            return rules.short_ttl_s
        # Providers do not say what becomes of a long entry that a short one extends.
        entry = None if hit is None else history.cache.get(arrival.keys[hit])
        if (seen := arrival.seen) and (seen.continues or not arrival.writes_end):
            if entry and entry.ttl_s > rules.short_ttl_s:
                return entry.ttl_s
            # While few pauses are known, the prefix's own last one says most.
            # A shared start never grows, so this write is its only chance of a longer lifetime.
            lifetimes = _COSTLY_LIFETIMES if seen.continues else 1
            lapsed = lifetimes * rules.short_ttl_s < seen.gap_s < rules.long_ttl_s
            if lapsed and not seen.recent and len(self.pauses) < _ENOUGH_PAUSES:
                return rules.long_ttl_s
        pauses = self._known(history)
        ping = rates.read if arrival.pingable else math.inf
        short, long = (
            write + pauses.cost_of_pauses(Stakes(ping, write - rates.read), ttl_s, now_s)
            for write, ttl_s in (
                (rates.short_write, rules.short_ttl_s),
                (rates.long_write, rules.long_ttl_s),
            )
        )
        return rules.long_ttl_s if long < short else rules.short_ttl_s

    def pause(
        self,
        history: History,
        decision: Decision,
        usage: Usage,
        stop_reason: str | None,
        payload: Any,
        payload_bytes: int,
    ) -> None:
        """Start to time the pause after a request, and watch its prefix if it can be pinged."""
        arrival, rates = decision.arrival, decision.arrival.rates
        tokens = usage.cached_tokens
        if not tokens or not decision.cached.markers or arrival.seen is None:
            return
        marker = decision.cached.markers[-1]
        key = arrival.keys[marker.block]
        if history.used_after(key, arrival.seen.visit):
            return
        if arrival.conversation:
            history.paused_keys[arrival.conversation] = key
        shared = arrival.seen.shared
        seen_tokens = 0 if shared is None else arrival.tokens[min(shared, marker.block)]
        fresh_tokens = round(tokens * (1 - seen_tokens / max(1, arrival.tokens[marker.block])))
        kind = PauseKind.TOOL_CALL if stop_reason in _TOOL_STOP_REASONS else PauseKind.END_OF_TURN
        if fresh_tokens and not arrival.seen.continues:
            kind = PauseKind.OPENING
        start_s, short_ttl_s = decision.sent_s, arrival.rules.short_ttl_s
        for pauses in (history.pauses, self.pauses):
            pauses.begin(key, tokens, fresh_tokens, kind=kind, start_s=start_s, ttl_s=short_ttl_s)
        if rates is None or payload is None or not arrival.pingable:
            return
        entry = history.cache.get(key)
        ttl_s = entry.ttl_s if entry else marker.ttl_s
        has_long = decision.cached.markers[0].ttl_s > short_ttl_s
        self.watchlist.watch(
            Ping(
                workspace=arrival.workspace,
                key=key,
                tokens=tokens,
                prompt_tokens=usage.prompt_tokens,
                ttl_s=ttl_s,
                rates=rates,
                write_usd=rates.long_write if ttl_s > short_ttl_s else rates.short_write,
                reserve_usd=usage.prompt_tokens
                * (rates.long_write if has_long else rates.short_write),
                kind=kind,
                request_s=start_s,
                used_s=start_s,
                payload=payload,
                payload_bytes=payload_bytes,
            )
        )

    def approve(self, history: History, ping: Ping, now_s: float) -> bool:
        """Whether a due ping is expected to pay. If not, its payload is let go."""
        outlook = self._known(history).outlook(
            ping.stakes, ping.ttl_s, kind=ping.kind, sent=ping.sent, now_s=now_s
        )
        expires_s = ping.used_s + ping.ttl_s
        approved = outlook.pings > 0 and now_s < expires_s and ping.payload is not None
        if approved:
            self.watchlist.schedule(ping, expires_s)
        elif ping.sent and now_s < expires_s:
            # It stays until it expires, so that a return by then is credited to its pings.
            self.watchlist.retire(ping, expires_s)
        else:
            self.watchlist.take([ping.key])
        return approved

    def record_ping(
        self, history: History, ping: Ping, usage: Usage | None, start_s: float
    ) -> float:
        spent_usd = 0.0 if usage is None else ping.rates.input_usd(usage)
        self.account.pings += 1
        self.account.spent_usd += spent_usd
        if usage is not None and usage.read_back(ping.tokens):
            history.cache.renew(ping.key, start_s)
            ping.used_s, ping.sent = start_s, ping.sent + 1
            self.watchlist.schedule(ping, ping.due_s)
        else:
            self.account.missed += 1
            if self.watchlist.holds(ping):
                self.watchlist.take([ping.key])
        return spent_usd

    def _known(self, history: History) -> Pauses:
        own = history.pauses
        return own if len(own) >= _ENOUGH_PAUSES else self.pauses
