"""Attention over pages, a span of them at a time, with a running softmax.

Spans start at fixed positions, and what a query may not see weighs exactly zero. So its result does
not depend on which other queries it is computed with.
"""

from warmfront.engine.numba.arrays import RUN_ROWS, SPAN_PAGES, Batch, Integers, Private, Shared
from warmfront.engine.numba.blocks import Blocks, block_bytes
from warmfront.engine.numba.product import TILE_ROWS, fetch, multiply
from warmfront.engine.numba.runtime import inlined, kernel
from warmfront.engine.numba.vectors import (
    WIDTH,
    address_of,
    at_least,
    exp2,
    first_lanes,
    largest,
    load,
    splat,
    store,
    total,
)

_BLOCK_BYTES = block_bytes(16)
_LINE_BYTES = 64
_UNSEEN = -3e38


@kernel
def attend(layer: int, rows: int, batch: Batch, shared: Shared, own: Private, pairs: range) -> None:
    """`pairs` numbers the pairs of a key head and a place in `in_order`. Only `rows` are needed."""
    pair, count = pairs.start, len(batch.in_order)
    while pair < pairs.stop:
        key_head, start = divmod(pair, count)
        stop, most = start + 1, min(count, start + min(pairs.stop - pair, RUN_ROWS))
        while stop < most and batch.tables[stop] == batch.tables[start]:
            stop += 1
        if batch.in_order[stop - 1] < rows:
            pages = batch.pages[batch.tables[start] :]
            _attend_run(layer, key_head, batch.in_order[start:stop], pages, batch, shared, own)
        pair += stop - start


@inlined
def _attend_run(
    layer: int,
    key_head: int,
    rows: Integers,
    pages: Integers,
    batch: Batch,
    shared: Shared,
    own: Private,
) -> None:
    """Adjacent tokens of one sequence. The queries of all heads that share the key fill tiles."""
    heads, chunks, _, _ = shared.queries.shape
    group = heads // shared.cache.shape[3]
    count, position = len(rows) * group, batch.positions[rows[0]]
    for query in range(count):
        tile, line = divmod(query, TILE_ROWS)
        row, head = rows[query // group], key_head * group + query % group
        own.peaks[tile, line] = _UNSEEN
        store(own.totals[tile, line], 0.0)
        for chunk in range(chunks):
            store(own.query_tiles[tile, chunk, line], load(shared.queries[head, chunk, row]))
            store(own.results[tile, chunk, line], 0.0)

    keys = address_of(shared.cache[layer, 0, 0, key_head])
    values = address_of(shared.cache[layer, 1, 0, key_head])
    page_bytes, page_count = shared.cache.strides[2], (position + len(rows) - 1) // WIDTH + 1
    tiles = -(-count // TILE_ROWS)
    for page in pages[: min(page_count, SPAN_PAGES)]:
        for line in range(0, chunks * _BLOCK_BYTES, _LINE_BYTES):
            fetch(keys + page * page_bytes + line)
            fetch(values + page * page_bytes + line)
    for span in range(0, page_count, SPAN_PAGES):
        now, later = pages[span:], pages[span + SPAN_PAGES :]
        seen = position + 1 - span * WIDTH
        for tile in range(tiles):
            first, lines = tile * TILE_ROWS, min(count - tile * TILE_ROWS, TILE_ROWS)
            used = min((seen + (first + lines - 1) // group - 1) // WIDTH + 1, SPAN_PAGES)
            if used <= 0:
                continue
            # The tiles share the fetching of the next span.
            share = tile, tiles * (span + SPAN_PAGES < page_count)
            for page in range(used):
                right = Blocks(keys + now[page] * page_bytes, shared.counting, _BLOCK_BYTES)
                ahead = Blocks(keys + later[page] * page_bytes, shared.counting, _BLOCK_BYTES)
                multiply(
                    own.scores[page], True, own.query_tiles[tile], lines, right, 16, ahead, share
                )
            for line in range(lines):
                _weigh(own, tile, line, min(seen + (first + line) // group, used * WIDTH), used)
            for chunk in range(chunks):
                right = Blocks(values + chunk * _BLOCK_BYTES, now, page_bytes)
                ahead = Blocks(values + chunk * _BLOCK_BYTES, later, page_bytes)
                weights = own.weight_tile[:used]
                multiply(own.results[tile, chunk], False, weights, lines, right, 16, ahead, share)

    for query in range(count):
        tile, line = divmod(query, TILE_ROWS)
        row, head = rows[query // group], key_head * group + query % group
        scale = 1 / total(load(own.totals[tile, line]))
        for chunk in range(chunks):
            target = shared.attended_tiles[row // TILE_ROWS, head * chunks + chunk, row % TILE_ROWS]
            store(target, load(own.results[tile, chunk, line]) * scale)


@inlined
def _weigh(own: Private, tile: int, line: int, seen: int, pages: int) -> None:
    """Turn a query's first `seen` scores into weights, and rescale its sums to the new peak."""
    whole, before = max(seen, 0) // WIDTH, own.peaks[tile, line]
    peaks = splat(before)
    for page in range(whole):
        peaks = at_least(load(own.scores[page, line]), peaks)
    if whole < pages:
        peaks = at_least(
            first_lanes(load(own.scores[whole, line]), seen - whole * WIDTH, _UNSEEN), peaks
        )
    peak = own.peaks[tile, line] = largest(peaks)
    fading = exp2(splat(before - peak))
    totals = load(own.totals[tile, line]) * fading
    for page in range(pages):
        weights = exp2(load(own.scores[page, line]) - peak)
        if page >= whole:
            weights = first_lanes(weights, seen - page * WIDTH, 0.0)
        totals = totals + weights
        store(own.weight_tile[page, line], weights)
    store(own.totals[tile, line], totals)
    for chunk in range(own.results.shape[1]):
        store(own.results[tile, chunk, line], load(own.results[tile, chunk, line]) * fading)
