"""Attention over pages, a *span* of them at a time.

Spans start at fixed positions, and each is summed up by itself. So a query's result depends neither
on which other queries it is computed with, nor on which thread takes which span.
"""

from typing import Any

from numpy.typing import NDArray

from warmfront.engine.numba.arrays import RUN_ROWS, SPAN_PAGES, Batch, Integers, Private, Shared
from warmfront.engine.numba.loops import TILE_ROWS
from warmfront.engine.numba.product import fetch, multiply
from warmfront.engine.numba.runtime import inlined, kernel
from warmfront.engine.numba.softmax import clear, conclude, merge, weigh
from warmfront.engine.numba.squares import Squares, square_bytes
from warmfront.engine.numba.vectors import WIDTH, address_of, load, store

_SQUARE_BYTES = square_bytes(16)
_LINE_BYTES = 64
_SPAN_TOKENS = SPAN_PAGES * WIDTH


@kernel
def attend(layer: int, rows: int, batch: Batch, shared: Shared, own: Private, share: range) -> None:
    """For each key head in turn, `share` counts the spans of a split pass, or else `in_order`.

    Only the first `rows` rows are needed.
    """
    count = len(batch.in_order)
    each = batch.split_spans or count
    for key_head in range(share.start // each, -(-share.stop // each)):
        part = range(max(share.start - key_head * each, 0), min(share.stop - key_head * each, each))
        places = range(count) if batch.split_spans else part
        spans = part if batch.split_spans else range(len(batch.pages))
        start = places.start
        while start < places.stop:
            stop, most = start + 1, min(start + RUN_ROWS, places.stop)
            needed, first_page = batch.in_order[start] < rows, batch.pages[batch.tables[start]]
            while stop < most and batch.pages[batch.tables[stop]] == first_page:
                needed |= batch.in_order[stop] < rows
                stop += 1
            if needed:
                _attend_run(layer, key_head, range(start, stop), spans, batch, shared, own)
            start = stop


@kernel
def join_spans(batch: Batch, shared: Shared, own: Private, share: range) -> None:
    """End a split pass's attention. `share` counts each row's heads."""
    summary = own.summaries[0]
    for query in share:
        row, head = divmod(query, len(shared.queries))
        clear(summary)
        for span in range(batch.positions[row] // _SPAN_TOKENS + 1):
            merge(summary, shared.span_summaries[span, row, head])
        conclude(summary, _result_of(shared, row, head))


@inlined
def _attend_run(
    layer: int, key_head: int, run: range, spans: range, batch: Batch, shared: Shared, own: Private
) -> None:
    """Rows that begin with the same page. The queries of all heads that share a key fill tiles."""
    heads, chunks, _, _ = shared.queries.shape
    group = heads // shared.cache.shape[3]
    count, length = len(run) * group, 0
    for query in range(count):
        place, head = run.start + query // group, key_head * group + query % group
        row = batch.in_order[place]
        own.rows[query], own.heads[query], own.tables[query] = row, head, batch.tables[place]
        length = max(length, batch.positions[row] + 1)
        clear(own.summaries[query])
        for chunk in range(chunks):
            values = load(shared.queries[head, chunk, row])
            store(own.query_tiles[query // TILE_ROWS, chunk, query % TILE_ROWS], values)

    keys = address_of(shared.cache[layer, 0, 0, key_head])
    values_at = address_of(shared.cache[layer, 1, 0, key_head])
    stop, tiles = min(spans.stop, -(-length // _SPAN_TOKENS)), -(-count // TILE_ROWS)
    pages = batch.pages[own.tables[0] :][: -(-length // WIDTH)]
    for page in pages[spans.start * SPAN_PAGES :][:SPAN_PAGES]:
        for line in range(0, chunks * _SQUARE_BYTES, _LINE_BYTES):
            fetch(keys + page * shared.cache.strides[2] + line)
            fetch(values_at + page * shared.cache.strides[2] + line)
    for span in range(spans.start, stop):
        for tile in range(tiles):
            queries = range(tile * TILE_ROWS, min((tile + 1) * TILE_ROWS, count))
            # The tiles share the fetching of the next span.
            fetching = tile, tiles * (span + 1 < stop)
            _sum_up(keys, values_at, span, queries, fetching, batch, shared, own)
            for query in queries:
                summary = own.span_summaries[:, query - queries.start]
                if not batch.split_spans:
                    merge(own.summaries[query], summary)
                    continue
                kept = shared.span_summaries[span, own.rows[query], own.heads[query]]
                for chunk in range(len(summary)):
                    store(kept[chunk], load(summary[chunk]))
    for query in range(0 if batch.split_spans else count):
        conclude(own.summaries[query], _result_of(shared, own.rows[query], own.heads[query]))


@inlined
def _sum_up(
    keys: int,
    values: int,
    span: int,
    queries: range,
    fetching: tuple[int, int],
    batch: Batch,
    shared: Shared,
    own: Private,
) -> None:
    """One span for one tile, into `own.span_summaries`. The keys and values are addresses."""
    page_bytes, tile = shared.cache.strides[2], own.query_tiles[queries.start // TILE_ROWS]
    rows, tables = own.rows[queries.start : queries.stop], own.tables[queries.start :]
    pieces = own.pieces[: _cut_span(span, rows, tables, batch, own)]
    for first, last, table, begin, end in pieces:
        for page in range(begin, end):
            now, later = batch.pages[table + page], batch.pages[table + page + SPAN_PAGES]
            right = Squares(keys + now * page_bytes, shared.counting, _SQUARE_BYTES)
            ahead = Squares(keys + later * page_bytes, shared.counting, _SQUARE_BYTES)
            scores = own.scores[page, first:]
            multiply(scores, True, tile[:, first:], last - first, right, 16, ahead, fetching)
    for line in range(len(rows)):
        seen = batch.positions[rows[line]] + 1 - span * _SPAN_TOKENS
        reached = own.scores[: own.reach[line], line]
        weigh(reached, seen, own.weight_tile[:, line], own.span_summaries[:, line])
    for first, last, table, begin, end in pieces:
        weights, pages = own.weight_tile[begin:end, first:], batch.pages[table + begin :]
        for chunk in range(len(tile)):
            right = Squares(values + chunk * _SQUARE_BYTES, pages, page_bytes)
            ahead = Squares(right.address, pages[SPAN_PAGES:], page_bytes)
            sums = own.span_summaries[chunk, first:]
            multiply(sums, False, weights, last - first, right, 16, ahead, fetching)


@inlined
def _cut_span(span: int, rows: Integers, tables: Integers, batch: Batch, own: Private) -> int:
    """List a tile's products in `own.pieces`, and count them.

    The first is of all its lines, with the pages that they share. Then each sequence has its own.
    A piece is a range of lines, where their span starts in `batch.pages`, and a range of pages.
    """
    count, first, common, skipped = 1, 0, SPAN_PAGES, span * SPAN_PAGES
    first_table = tables[0] + skipped
    while first < len(rows):
        last, table = first + 1, tables[first] + skipped
        while last < len(rows) and tables[last] == tables[first]:
            last += 1
        reach = min(max(batch.positions[rows[last - 1]] // WIDTH + 1 - skipped, 0), SPAN_PAGES)
        own.reach[first:last], own.pieces[count] = reach, (first, last, table, 0, reach)
        common = min(common, reach)
        # States that share a page share all before it.
        while common and batch.pages[table + common - 1] != batch.pages[first_table + common - 1]:
            common -= 1
        count, first = count + 1, last
    own.pieces[0] = 0, len(rows), first_table, 0, common
    own.pieces[1:count, 3] = common
    return count if count > 2 else 1


@inlined
def _result_of(shared: Shared, row: int, head: int) -> NDArray[Any]:
    return shared.attended_tiles[
        row // TILE_ROWS, head * shared.queries.shape[1] :, row % TILE_ROWS
    ]
