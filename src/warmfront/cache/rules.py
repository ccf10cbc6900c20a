"""What differs between providers and models, as data."""

from dataclasses import dataclass

from warmfront.prompt.model import FIVE_MINUTES_S, ONE_HOUR_S


@dataclass(frozen=True)
class Rules:
    """The defaults are the Claude API's."""

    min_tokens: int = 1024
    """A shorter prefix is silently left uncached."""
    max_markers: int = 4
    lookback: int = 20
    """Positions that each marker checks, its own included."""
    collapses_tool_runs: bool = True
    """Whether consecutive tool calls, or consecutive tool results, are one position."""
    short_ttl_s: int = FIVE_MINUTES_S
    long_ttl_s: int = ONE_HOUR_S
