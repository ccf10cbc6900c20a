"""One fault's misses over time: when they matter, and when they have stopped."""

from collections import deque
from dataclasses import dataclass, field, replace

from warmfront.diagnosis.totals import Totals
from warmfront.ledger.rows import AlertRow, Row, to_diagnosis

STREAK_MISSES = 3
STREAK_GAP_S = 900
QUIET_S = 3600
UNLIKE_HITS = 20
MATERIAL_PERCENT = 5
MATERIAL_USD = 1.0
_MAX_CONVERSATIONS = 32


@dataclass
class Streak:
    """Misses with one cause at one place. With an alert, it is an open incident."""

    last_s: float = 0.0
    misses: int = 0
    conversations: deque[str] = field(default_factory=lambda: deque(maxlen=_MAX_CONVERSATIONS))
    hits: int = 0
    """Since the last miss, in the conversations that missed."""
    other_hits: int = 0
    most_hits: int = 0
    """Of any kind, between two of its misses."""
    like_hits: int = 0
    """Since the last miss, in any conversation, reading about what that miss should have."""
    readable_tokens: int = 0
    rhythm_s: float = 0.0
    """The longest time between two of its misses that had hits between them."""
    relapsed: bool = False
    """Whether it has struck again after a hit in its own conversations."""
    traffic: Totals | None = None
    """All since its first miss, for a fault that may recur, until there is an alert."""
    own: Totals = field(default_factory=Totals)
    alert: AlertRow | None = None

    def add_miss(self, row: Row) -> None:
        if row.start_s - self.last_s > STREAK_GAP_S:
            self.misses = 0
        else:
            self.most_hits = max(self.most_hits, self.other_hits)
            self.relapsed |= self.hits > 0
            if self.like_hits or self.hits:
                self.rhythm_s = max(self.rhythm_s, row.start_s - self.last_s)
        self.misses += 1
        self.last_s, self.readable_tokens = row.start_s, row.read_tokens + (row.lost_tokens or 0)
        self.hits = self.other_hits = self.like_hits = 0
        self.own.add(to_diagnosis(row, with_outline=False))
        if row.conversation not in self.conversations:
            self.conversations.append(row.conversation)

    def is_over(self, now_s: float, enough_hits: int) -> bool:
        """Hits that have come between its misses before count only once the next is overdue."""
        quiet_s = now_s - self.last_s
        overdue = quiet_s >= 2 * self.rhythm_s
        return (
            (self.hits >= enough_hits and not self.relapsed)
            or (max(self.hits, self.like_hits) >= enough_hits and overdue)
            # The fix may have shortened the prompt.
            or (self.other_hits >= UNLIKE_HITS + 3 * self.most_hits and overdue)
            or (self.other_hits >= UNLIKE_HITS and quiet_s > QUIET_S)
        )

    @property
    def is_material(self) -> bool:
        own, traffic = self.own, self.traffic
        if traffic is None or own.misses < STREAK_MISSES:
            return False
        lost = replace(
            traffic, lost_usd=own.lost_usd, unpriced_lost_tokens=own.unpriced_lost_tokens
        )
        return lost.lost_percent >= MATERIAL_PERCENT or own.lost_usd >= MATERIAL_USD
