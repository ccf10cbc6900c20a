"""The least that requests could have cost, with lifetimes and pings chosen knowing the future.

Each conversation gets one lifetime, or no caching, for the blocks that it is first to send. Each
time a block comes again it is read, after just enough pings, or written anew if that is cheaper.
No choice bears on another, so taking the cheapest of each is exact.
"""

from warmfront.policy.pauses import ping_interval_s
from warmfront.simulation.requests import SimulatedRequest

# What a conversation's blocks cost with no caching, the short lifetime and the long one.
_Costs = list[float]


class Hindsight:
    def __init__(self) -> None:
        self._fixed_usd = 0.0
        self._conversations: dict[bytes, _Costs] = {}
        self._blocks: dict[bytes, tuple[_Costs, float]] = {}

    @property
    def cost_usd(self) -> float:
        return self._fixed_usd + sum(map(min, self._conversations.values()))

    def feed(self, request: SimulatedRequest) -> None:
        rates, rules, tokens = request.rates, request.rules, request.tokens
        shared = next(
            (i for i, key in enumerate(request.keys) if key not in self._blocks), len(tokens)
        )
        own = self._conversations.setdefault(request.conversation, [0.0, 0.0, 0.0])
        readable = shared > 0 and tokens[shared - 1] >= rules.min_tokens
        cacheable = tokens[-1] >= rules.min_tokens
        lifetimes = ((rules.short_ttl_s, rates.short_write), (rules.long_ttl_s, rates.long_write))
        done = request.given_tokens
        self._fixed_usd += done * rates.read
        self._fixed_usd += (request.prompt_tokens - max(done, tokens[-1])) * rates.input
        for block, key in enumerate(request.keys):
            costs, used_s = self._blocks[key] if readable and block < shared else (own, None)
            size, done = max(0, tokens[block] - done), max(done, tokens[block])
            costs[0] += size * rates.input
            for option, (ttl_s, write) in enumerate(lifetimes, 1):
                price = write if cacheable else rates.input
                pings = None if used_s is None else pings_needed(request.start_s - used_s, ttl_s)
                if pings is not None and (request.pingable or not pings):
                    price = min(price, (pings + 1) * rates.read)
                costs[option] += size * price
            self._blocks[key] = costs, request.start_s


def pings_needed(gap_s: float, ttl_s: int) -> int:
    return 0 if gap_s < ttl_s else int((gap_s - ttl_s) // ping_interval_s(ttl_s)) + 1
