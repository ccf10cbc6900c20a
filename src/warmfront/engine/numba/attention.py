"""Attention over pages, a span of them at a time, with a running softmax.

Spans start at fixed positions, and what a query may not see weighs exactly zero. So its result does
not depend on which other queries it is computed with.
"""

from warmfront.engine.numba.arrays import RUN_ROWS, SPAN_PAGES, Batch, Integers, Private, Shared
from warmfront.engine.numba.blocks import Blocks, block_bytes
from warmfront.engine.numba.loops import TILE_ROWS
from warmfront.engine.numba.product import fetch, multiply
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
        needed, first_page = batch.in_order[start] < rows, batch.pages[batch.tables[start]]
        while stop < most and batch.pages[batch.tables[stop]] == first_page:
            needed |= batch.in_order[stop] < rows
            stop += 1
        if needed:
            _attend_run(layer, key_head, start, stop, batch, shared, own)
        pair += stop - start


@inlined
def _attend_run(
    layer: int, key_head: int, start: int, stop: int, batch: Batch, shared: Shared, own: Private
) -> None:
    """Rows that begin with the same pages. The queries of all heads that share a key fill tiles."""
    heads, chunks, _, _ = shared.queries.shape
    group = heads // shared.cache.shape[3]
    count, length = (stop - start) * group, 0
    for query in range(count):
        tile, line = divmod(query, TILE_ROWS)
        row, head = batch.in_order[start + query // group], key_head * group + query % group
        own.tables[tile, line] = batch.tables[start + query // group]
        own.lengths[tile, line] = batch.positions[row] + 1
        length = max(length, own.lengths[tile, line])
        own.peaks[tile, line] = _UNSEEN
        store(own.totals[tile, line], 0.0)
        for chunk in range(chunks):
            store(own.query_tiles[tile, chunk, line], load(shared.queries[head, chunk, row]))
            store(own.results[tile, chunk, line], 0.0)

    keys = address_of(shared.cache[layer, 0, 0, key_head])
    values = address_of(shared.cache[layer, 1, 0, key_head])
    page_bytes, tiles = shared.cache.strides[2], -(-count // TILE_ROWS)
    for page in batch.pages[batch.tables[start] :][: min(_pages_for(length), SPAN_PAGES)]:
        for line in range(0, chunks * _BLOCK_BYTES, _LINE_BYTES):
            fetch(keys + page * page_bytes + line)
            fetch(values + page * page_bytes + line)
    for span in range(0, _pages_for(length), SPAN_PAGES):
        for tile in range(tiles):
            lines = min(count - tile * TILE_ROWS, TILE_ROWS)
            pieces = own.pieces[: _cut_span(span, tile, lines, batch.pages, own)]
            # The tiles share the fetching of the next span.
            share = tile, tiles * (span + SPAN_PAGES < _pages_for(length))
            for first, last, table, begin, end in pieces:
                queries = own.query_tiles[tile, :, first:]
                for page in range(begin, end):
                    now, later = batch.pages[table + page], batch.pages[table + page + SPAN_PAGES]
                    right = Blocks(keys + now * page_bytes, shared.counting, _BLOCK_BYTES)
                    ahead = Blocks(keys + later * page_bytes, shared.counting, _BLOCK_BYTES)
                    scores = own.scores[page, first:]
                    multiply(scores, True, queries, last - first, right, 16, ahead, share)
            for line in range(lines):
                _weigh(own, tile, line, own.lengths[tile, line] - span * WIDTH, own.reach[line])
            for first, last, table, begin, end in pieces:
                weights, pages = own.weight_tile[begin:end, first:], batch.pages[table + begin :]
                for chunk in range(chunks):
                    right = Blocks(values + chunk * _BLOCK_BYTES, pages, page_bytes)
                    ahead = Blocks(right.address, pages[SPAN_PAGES:], page_bytes)
                    results = own.results[tile, chunk, first:]
                    multiply(results, False, weights, last - first, right, 16, ahead, share)

    for query in range(count):
        tile, line = divmod(query, TILE_ROWS)
        row, head = batch.in_order[start + query // group], key_head * group + query % group
        scale = 1 / total(load(own.totals[tile, line]))
        for chunk in range(chunks):
            target = shared.attended_tiles[row // TILE_ROWS, head * chunks + chunk, row % TILE_ROWS]
            store(target, load(own.results[tile, chunk, line]) * scale)


@inlined
def _cut_span(span: int, tile: int, lines: int, pages: Integers, own: Private) -> int:
    """List a tile's products in `own.pieces`, and count them.

    The first is of all lines, with the pages that they share. Then each sequence has its own. A
    piece is a range of lines, where their span starts in `pages`, and a range of its pages.
    """
    count, first, common = 1, 0, SPAN_PAGES
    while first < lines:
        last, table = first + 1, own.tables[tile, first] + span
        while last < lines and own.tables[tile, last] == own.tables[tile, first]:
            last += 1
        reach = min(max(_pages_for(own.lengths[tile, last - 1]) - span, 0), SPAN_PAGES)
        own.reach[first:last], own.pieces[count] = reach, (first, last, table, 0, reach)
        common = min(common, reach)
        # States that share a page share all before it.
        while common and pages[table + common - 1] != pages[own.pieces[1, 2] + common - 1]:
            common -= 1
        count, first = count + 1, last
    own.pieces[0] = 0, lines, own.pieces[1, 2], 0, common
    for piece in range(1, count):
        own.pieces[piece, 3] = common
    return count if count > 2 else 1


@inlined
def _pages_for(tokens: int) -> int:
    return -(-tokens // WIDTH)


@inlined
def _weigh(own: Private, tile: int, line: int, seen: int, pages: int) -> None:
    """Turn a query's first `seen` scores into weights, and rescale its sums to the new peak."""
    whole, before = min(max(seen, 0) // WIDTH, pages), own.peaks[tile, line]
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
