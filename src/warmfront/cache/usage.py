"""How a prompt's tokens split between the cache and plain input."""

from typing import NamedTuple


class Usage(NamedTuple):
    """Token counts in one spelling for every provider. No two fields overlap."""

    uncached_tokens: int = 0
    read_tokens: int = 0
    short_write_tokens: int = 0
    """Written with the provider's default lifetime: 5 minutes, or 30 on OpenAI."""
    long_write_tokens: int = 0
    """Written with its longer one: 1 hour, or 12 on OpenAI."""
    output_tokens: int = 0

    @property
    def written_tokens(self) -> int:
        return self.short_write_tokens + self.long_write_tokens

    @property
    def prompt_tokens(self) -> int:
        uncached, read, short, long, _ = self
        return uncached + read + short + long

    @property
    def cached_tokens(self) -> int:
        """Read or written."""
        return self.read_tokens + self.short_write_tokens + self.long_write_tokens

    def read_back(self, prefix_tokens: int) -> bool:
        """Whether a prefix of about this size was still cached. If not, a ping for it missed."""
        return self.read_tokens >= 0.9 * max(prefix_tokens, 1)
