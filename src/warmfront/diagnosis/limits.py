"""How much an analyser remembers of earlier requests. Past a limit, it forgets the oldest."""

from typing import NamedTuple

# What Python spends on one of each, over all the maps that hold it.
_ENTRY_BYTES = 600
_CONVERSATION_BYTES = 1500
_SCOPE_BYTES = 6000


class Limits(NamedTuple):
    """The defaults suit a log, or a proxy's traffic."""

    threads_bytes: int = 96 << 20
    """The latest request of each conversation. Their index takes nearly as much again."""
    kinds_bytes: int = 24 << 20
    entries: int = 60_000
    """Expired entries count too: they are what tells an expiry from new content."""
    conversations: int = 20_000
    open_conversations: int = 2000
    """Those of one request so far, which may yet go on."""
    scopes: int = 20_000
    shares_blocks: bool = True
    """Whether equal blocks of two prompts are one object, as when the analyser parses them.

    It then also keeps the parts that it has parsed lately.
    """

    @classmethod
    def within(cls, memory_bytes: int) -> "Limits":
        """About so much memory in all, for a caller that brings its prompts already parsed."""
        share = max(memory_bytes // 16, 1)
        conversations = max(share // _CONVERSATION_BYTES, 1)
        return cls(
            threads_bytes=5 * share,  # And four shares for their index.
            kinds_bytes=2 * share,
            entries=max(3 * share // _ENTRY_BYTES, 1),
            conversations=conversations,
            open_conversations=conversations,
            scopes=max(share // _SCOPE_BYTES, 1),
            shares_blocks=False,
        )


DEFAULT_LIMITS = Limits()
