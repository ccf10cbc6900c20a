"""One budget for all that the server remembers of requests beside their keys and values."""

from typing import NamedTuple

DEFAULT_SIDE_BYTES = 256 * 2**20
_KEPT_S = 24 * 3600
_STRICTLY_KEPT_S = 300


class SideStores(NamedTuple):
    """Each store drops what it has used least recently. The shares add up to the total."""

    total_bytes: int = DEFAULT_SIDE_BYTES
    strict: bool = False
    auto_cache: bool = False

    @property
    def responses_bytes(self) -> int:
        """Responses that a client may name instead of sending them again."""
        return self.total_bytes * 6 // 16 - self.policy_bytes

    @property
    def policy_bytes(self) -> int:
        """The digests of earlier prompts, by which `--auto-cache` places its markers."""
        return self.total_bytes * 2 // 16 if self.auto_cache else 0

    @property
    def analysis_bytes(self) -> int:
        """Recent prompts, to explain misses by. There is one such store for each provider's API."""
        return self.total_bytes * 2 // 16

    @property
    def diagnostics_bytes(self) -> int:
        """Prompts that a client may ask to be compared with."""
        return max(self.total_bytes // 16, 1)

    @property
    def spans_bytes(self) -> int:
        """Token ids of recent blocks. They spell the prompt, so a strict cache keeps none."""
        return 0 if self.strict else self.total_bytes * 3 // 32

    @property
    def spares_bytes(self) -> int:
        """Token ids of spare work."""
        return self.total_bytes * 2 // 16

    @property
    def notes_bytes(self) -> int:
        """Earlier replies to draft from, and as much again for the keys of lost entries."""
        return self.total_bytes // 64

    @property
    def days_bytes(self) -> int:
        """The keys of live prefixes, for a template that prints the date."""
        return self.total_bytes // 32

    @property
    def monitor_bytes(self) -> int:
        """What alerts go by, and the figures of requests that have no prompt to explain them by."""
        return self.total_bytes // 32

    @property
    def kept_s(self) -> int:
        """How long unused responses and prompts stay."""
        return _STRICTLY_KEPT_S if self.strict else _KEPT_S
