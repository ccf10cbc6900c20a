"""The plan of a pass: a row for each token, and a work list for attention. It is plain NumPy.

Attention always folds a token's keys in fixed *spans* of 512, so that its result does not depend on
the pass. A long pass gives each tile of rows all its spans. A short pass has too few tiles to fill
a GPU, so each span is an item of its own, whose *partial* results are joined afterwards. Rows that
share a span's pages share its items, so a batch reads a common prefix once.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmfront.engine.page_memory import PAGE_TOKENS

SPAN_TOKENS = 512
SHORT_PASS_TOKENS = 256
MAX_PARTIALS = 16_384
ITEM_FIELDS = 5
"""An item is its first row, its count of rows, where its page table starts, and a range of keys."""
Ints = NDArray[np.int32]

_SPAN_PAGES = SPAN_TOKENS // PAGE_TOKENS


class Append(NamedTuple):
    """One state's part in a pass."""

    start: int
    tokens: Sequence[int]
    pages: Ints
    """They already have room for the new tokens."""


class Plan(NamedTuple):
    """The arrays have an element for each row, unless they say otherwise."""

    first_rows: Ints
    """For each append, in the order given."""
    ids: Ints
    positions: Ints
    last_keys: Ints
    """The last position that each row sees."""
    slots: Ints
    """Where its keys and values go: the page times its size, plus the place in the page."""
    first_partials: Ints
    items: Ints
    tables: Ints
    """All page tables, one after another."""
    is_split: bool
    """Whether each item is one span."""


def plan_pass(
    appends: Sequence[Append], tile_rows: int, both_ways: Sequence[tuple[int, int, int]] = ()
) -> Plan:
    """`both_ways` lists an append and a range of its positions, which all see each other."""
    starts = np.array([append.start for append in appends])
    counts = np.array([len(append.tokens) for append in appends])
    tables = np.concatenate([append.pages for append in appends])
    table_starts = _starts(np.array([len(append.pages) for append in appends]))
    owners = _span_owners(starts, counts, tables, table_starts)
    order = np.lexsort(owners.T[::-1])
    starts, counts, table_starts, owners = (
        each[order] for each in (starts, counts, table_starts, owners)
    )
    rows, first_rows = _starts(counts), np.empty(len(appends), np.int32)
    first_rows[order] = rows
    positions = np.repeat(starts, counts) + _ranks(counts)
    pages = tables[np.repeat(table_starts, counts) + positions // PAGE_TOKENS]
    last_keys = positions.copy()
    for at, start, stop in both_ways:
        shift = first_rows[at] - appends[at].start
        last_keys[shift + start : shift + stop] = stop - 1
    partials = last_keys // SPAN_TOKENS + 1
    is_split = len(positions) <= SHORT_PASS_TOKENS and partials.sum() <= MAX_PARTIALS
    if is_split:
        runs = _shared_runs(owners, starts + counts, rows, counts, table_starts)
    else:
        runs = np.stack([rows, counts, table_starts, 0 * rows, starts + counts], axis=1)
    return Plan(
        first_rows,
        np.array([token for at in order.tolist() for token in appends[at].tokens], np.int32),
        positions,
        last_keys,
        pages * PAGE_TOKENS + positions % PAGE_TOKENS,
        _starts(partials),
        _tiled(runs, tile_rows, last_keys),
        tables,
        bool(is_split),
    )


def _span_owners(starts: Ints, counts: Ints, tables: Ints, table_starts: Ints) -> Ints:
    """For each append and span, a number that is equal only where the span's pages are.

    States share pages from their start on, so a span's last page stands for all of them.
    """
    spans = np.arange(-(-(starts + counts).max() // SPAN_TOKENS))
    is_past = (spans + 1) * SPAN_TOKENS <= starts[:, None]
    last_pages = tables.take(table_starts[:, None] + (spans + 1) * _SPAN_PAGES - 1, mode="clip")
    return np.where(is_past, last_pages, -1 - np.arange(len(starts))[:, None])


def _shared_runs(owners: Ints, ends: Ints, rows: Ints, counts: Ints, table_starts: Ints) -> Ints:
    """For each span, an item for each run of neighbours that share it."""
    spans, appends = np.nonzero(np.arange(owners.shape[1])[:, None] * SPAN_TOKENS < ends)
    owner = owners[appends, spans]
    firsts = np.flatnonzero(np.r_[True, (owner[1:] != owner[:-1]) | (spans[1:] != spans[:-1])])
    lengths = np.add.reduceat(counts[appends], firsts)
    low, leaders = spans[firsts] * SPAN_TOKENS, appends[firsts]
    return np.stack([rows[leaders], lengths, table_starts[leaders], low, low + SPAN_TOKENS], axis=1)


def _tiled(runs: Ints, tile_rows: int, last_keys: Ints) -> Ints:
    tiles = -(-runs[:, 1] // tile_rows)
    items, skipped = np.repeat(runs, tiles, axis=0), _ranks(tiles) * tile_rows
    items[:, 0] += skipped
    items[:, 1] = np.minimum(items[:, 1] - skipped, tile_rows)
    items[:, 4] = np.minimum(items[:, 4], last_keys[items[:, 0] + items[:, 1] - 1] + 1)
    return np.asarray(items[items[:, 3] < items[:, 4]], np.int32)


def _starts(counts: Ints) -> Ints:
    return np.asarray(counts.cumsum() - counts, np.int32)


def _ranks(counts: Ints) -> Ints:
    """0, 1, 2 and so on, up to each count in turn."""
    return np.asarray(np.arange(counts.sum()) - np.repeat(_starts(counts), counts), np.int32)
