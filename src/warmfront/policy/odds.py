"""How likely a stretch of a prompt is to be read again.

Writing a stretch is a bet. Every bet is scored, placed or not, so learning costs nothing: writing
stops on traffic that never repeats and starts again when it does. Bets weigh by their tokens.
"""

from collections import defaultdict, deque
from dataclasses import dataclass
from itertools import pairwise

# At a write premium of 0.25 and a read price of 0.1, ten lost bets use up this head start.
_PRIOR_BETS = 2.7
_DECAY = 0.98


@dataclass(slots=True)
class Score:
    """Of one kind of bet, the older ones fading."""

    bets: float = 0.0
    tokens: float = 0.0
    won_tokens: float = 0.0

    def count(self, tokens: int) -> None:
        self.bets = self.bets * _DECAY + 1
        self.tokens = self.tokens * _DECAY + tokens
        self.won_tokens *= _DECAY

    def without(self, part: "Score") -> "Score":
        won_tokens = self.won_tokens - part.won_tokens
        return Score(self.bets - part.bets, self.tokens - part.tokens, won_tokens)

    def chance(self, prior: float) -> float:
        if self.bets <= 0 or self.tokens <= 0:
            return prior
        wins = self.bets * max(0.0, self.won_tokens) / self.tokens
        return min(1.0, (wins + _PRIOR_BETS * prior) / (self.bets + _PRIOR_BETS))


@dataclass(slots=True)
class Bet:
    scores: tuple[Score, ...]
    """Those that it counts in, each a part of the next."""
    from_tokens: int
    to_tokens: int
    patient: bool
    """Whether it counts only once it is won or its entry would have expired. Any other counts as
    lost until it is won, since a flood of one-off prompts gives no other sign."""
    opened: bool = False
    counted: bool = False
    won: float = 0.0

    @property
    def tokens(self) -> int:
        return self.to_tokens - self.from_tokens

    @property
    def chance(self) -> float:
        """From the narrowest score, and while that says little, from the rest of the next."""
        chance = 1.0
        for whole, part in pairwise(reversed(self.scores)):
            chance = whole.without(part).chance(prior=chance)
        return self.scores[0].chance(prior=chance)

    def count(self) -> None:
        if not self.counted:
            self.counted = True
            for score in self.scores:
                score.count(self.tokens)

    def credit(self, reused_tokens: int, worth: float) -> None:
        """A later request has had the first `reused_tokens` of the prompt."""
        if not self.opened:
            return
        won = worth * (min(reused_tokens, self.to_tokens) - self.from_tokens)
        if (gain := won - self.won) > 0:
            self.count()
            self.won = won
            for score in self.scores:
                score.won_tokens += gain


class Odds:
    """The scores of all workspaces together, by kind of bet. They hold no digest of any prompt."""

    def __init__(self, most_open_bets: int) -> None:
        self._most_open_bets = most_open_bets
        self.scores: defaultdict[str, Score] = defaultdict(Score)
        self._waiting: deque[tuple[float, Bet]] = deque()

    def open(self, bet: Bet, expires_s: float) -> None:
        if bet.opened or bet.tokens <= 0:
            return
        bet.opened = True
        if bet.patient:
            self._waiting.append((expires_s, bet))
        else:
            bet.count()

    def close_expired(self, now_s: float) -> None:
        waiting = self._waiting
        while waiting and (waiting[0][0] <= now_s or len(waiting) > self._most_open_bets):
            waiting.popleft()[1].count()
