"""The premium that was paid on writes which nobody read, and which no miss accounts for."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from warmfront.cache.catalog import Catalog
from warmfront.diagnosis.fixes import EXPLICIT_MODE, UNREAD_WRITES
from warmfront.diagnosis.results import Diagnosis


class UnreadWrites(NamedTuple):
    requests: int = 0
    tokens: int = 0
    usd: float = 0.0
    """What they cost above plain input."""
    automatic: int = 0
    """How many of the requests went to a provider that writes without being asked."""

    @property
    def fix(self) -> str:
        return f"{UNREAD_WRITES} {EXPLICIT_MODE}" if self.automatic else UNREAD_WRITES


def unread_writes(diagnoses: Iterable[Diagnosis], catalog: Catalog) -> UnreadWrites:
    """Of requests that no conversation goes on from, where those are the rule for a model.

    A conversation's last write is never read either, but nobody can know that it is the last.
    """
    conversations: defaultdict[tuple[str, str], dict[str, Diagnosis | None]] = defaultdict(dict)
    reads: defaultdict[tuple[str, str], set[int]] = defaultdict(set)
    for each in diagnoses:
        if each.markers is not None and not each.ping and (usage := each.usage).cached_tokens:
            alone = conversations[cache := (each.workspace, each.model)]
            if each.conversation not in alone:
                reads[cache].add(usage.read_tokens)
            alone[each.conversation] = None if each.conversation in alone else each
    found = []
    for cache, alone in conversations.items():
        singles, sizes = list(filter(None, alone.values())), sorted(reads[cache])
        unread = list(filter(None, (_unread(each, sizes, catalog) for each in singles)))
        if len(unread) > 1 and 2 * len(singles) > len(alone):
            found += unread
    return UnreadWrites(*map(sum, zip(*found, strict=True)))


def _unread(each: Diagnosis, read_sizes: list[int], catalog: Catalog) -> UnreadWrites | None:
    """The longest read that fits within what it cached is taken to have been of its entry."""
    usage = each.usage
    if not usage.written_tokens:
        return None
    # An estimated read may exceed the estimated write by a little.
    read_back = read_sizes[bisect_right(read_sizes, usage.cached_tokens * 1.02) - 1]
    accounted = max(read_back, usage.read_tokens + (each.miss.lost_tokens if each.miss else 0))
    rates = catalog.rates(each.provider, each.model, each.start_s, usage.prompt_tokens)
    if (tokens := usage.cached_tokens - accounted) <= 0 or rates is None:
        return None
    price = rates.short_write if usage.short_write_tokens else rates.long_write
    automatic = catalog.rules(each.rules_name, each.model).automatic
    return UnreadWrites(1, tokens, tokens * (price - rates.input), int(automatic))
