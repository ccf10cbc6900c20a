"""Attention over pages, a partition of them at a time, as in vLLM's paged attention.

Partitions start at fixed positions, and each is summed up by itself. So a query's result depends
neither on which other queries it is computed with, nor on which thread takes which partition.
"""

from warmfront.engine.numba.arrays import (
    GROUP_ROWS,
    PARTITION_PAGES,
    Batch,
    Floats,
    Integers,
    Private,
    Shared,
)
from warmfront.engine.numba.blocks import BLOCK_BYTES, Blocks
from warmfront.engine.numba.linear import put
from warmfront.engine.numba.loops import TILE_ROWS
from warmfront.engine.numba.product import fetch, multiply
from warmfront.engine.numba.runtime import inlined, kernel
from warmfront.engine.numba.softmax import clear, inverse_total, merge, weigh
from warmfront.engine.numba.vectors import WIDTH, address_of, load, store

_LINE_BYTES = 64
_PARTITION_TOKENS = PARTITION_PAGES * WIDTH


@kernel
def attend(layer: int, rows: int, batch: Batch, shared: Shared, own: Private, share: range) -> None:
    """For each key head in turn, `share` counts the partitions of a split pass, or else `in_order`.

    Only the first `rows` rows are needed.
    """
    count = len(batch.in_order)
    each = batch.split_partitions or count
    for key_head in range(share.start // each, -(-share.stop // each)):
        part = range(max(share.start - key_head * each, 0), min(share.stop - key_head * each, each))
        places = range(count) if batch.split_partitions else part
        partitions = part if batch.split_partitions else range(len(batch.pages))
        start = places.start
        while start < places.stop:
            stop, most = start + 1, min(start + GROUP_ROWS, places.stop)
            needed, first_page = batch.in_order[start] < rows, batch.pages[batch.tables[start]]
            while stop < most and batch.pages[batch.tables[stop]] == first_page:
                needed |= batch.in_order[stop] < rows
                stop += 1
            if needed:
                _attend_group(layer, key_head, range(start, stop), partitions, batch, shared, own)
            start = stop


@kernel
def join_partitions(batch: Batch, shared: Shared, own: Private, share: range) -> None:
    """End a split pass's attention. `share` counts each row's heads."""
    summary = own.summaries[0]
    for query in share:
        row, head = divmod(query, len(shared.queries))
        clear(summary)
        for partition in range(batch.positions[row] // _PARTITION_TOKENS + 1):
            merge(summary, shared.partition_summaries[partition, row, head])
        _conclude(summary, shared, row, head)


@inlined
def _attend_group(
    layer: int,
    key_head: int,
    members: range,
    partitions: range,
    batch: Batch,
    shared: Shared,
    own: Private,
) -> None:
    """Rows that begin with the same page. The queries of all heads that share a key fill tiles."""
    heads, vectors, _, _ = shared.queries.shape
    group = heads // shared.cache.shape[3]
    count, length = len(members) * group, 0
    for query in range(count):
        place, head = members.start + query // group, key_head * group + query % group
        row = batch.in_order[place]
        own.rows[query], own.heads[query], own.tables[query] = row, head, batch.tables[place]
        length = max(length, batch.positions[row] + 1)
        clear(own.summaries[query])
        for vector in range(vectors):
            values = load(shared.queries[head, vector, row])
            store(own.query_tiles[query // TILE_ROWS, vector, query % TILE_ROWS], values)

    keys = address_of(shared.cache[layer, 0, 0, key_head])
    values_at = address_of(shared.cache[layer, 1, 0, key_head])
    stop, tiles = min(partitions.stop, -(-length // _PARTITION_TOKENS)), -(-count // TILE_ROWS)
    pages = batch.pages[own.tables[0] :][: -(-length // WIDTH)]
    for page in pages[partitions.start * PARTITION_PAGES :][:PARTITION_PAGES]:
        for line in range(0, vectors * BLOCK_BYTES, _LINE_BYTES):
            fetch(keys + page * shared.cache.strides[2] + line)
            fetch(values_at + page * shared.cache.strides[2] + line)
    for partition in range(partitions.start, stop):
        for tile in range(tiles):
            queries = range(tile * TILE_ROWS, min((tile + 1) * TILE_ROWS, count))
            # The tiles share the fetching of the next partition.
            fetching = tile, tiles * (partition + 1 < stop)
            _sum_up(keys, values_at, partition, queries, fetching, batch, shared, own)
            for query in queries:
                summary = own.partition_summaries[:, query - queries.start]
                if not batch.split_partitions:
                    merge(own.summaries[query], summary)
                    continue
                kept = shared.partition_summaries[partition, own.rows[query], own.heads[query]]
                for vector in range(len(summary)):
                    store(kept[vector], load(summary[vector]))
    for query in range(0 if batch.split_partitions else count):
        _conclude(own.summaries[query], shared, own.rows[query], own.heads[query])


@inlined
def _sum_up(
    keys: int,
    values: int,
    partition: int,
    queries: range,
    fetching: tuple[int, int],
    batch: Batch,
    shared: Shared,
    own: Private,
) -> None:
    """One partition for one tile, into `own.partition_summaries`. Keys and values are addresses."""
    page_bytes, tile = shared.cache.strides[2], own.query_tiles[queries.start // TILE_ROWS]
    rows, tables = own.rows[queries.start : queries.stop], own.tables[queries.start :]
    products = own.products[: _cut_partition(partition, rows, tables, batch, own)]
    for first, last, table, begin, end in products:
        for page in range(begin, end):
            now, later = batch.pages[table + page], batch.pages[table + page + PARTITION_PAGES]
            right = Blocks(keys + now * page_bytes, shared.counting, BLOCK_BYTES)
            ahead = Blocks(keys + later * page_bytes, shared.counting, BLOCK_BYTES)
            scores = own.scores[page, first:]
            multiply(scores, True, tile[:, first:], last - first, right, ahead, fetching)
    for line in range(len(rows)):
        seen = batch.positions[rows[line]] + 1 - partition * _PARTITION_TOKENS
        reached = own.scores[: own.reach[line], line]
        weigh(reached, seen, own.weight_tile[:, line], own.partition_summaries[:, line])
    for first, last, table, begin, end in products:
        weights, pages = own.weight_tile[begin:end, first:], batch.pages[table + begin :]
        for vector in range(len(tile) if begin < end else 0):
            right = Blocks(values + vector * BLOCK_BYTES, pages, page_bytes)
            ahead = Blocks(right.address, pages[PARTITION_PAGES:], page_bytes)
            sums = own.partition_summaries[vector, first:]
            multiply(sums, False, weights, last - first, right, ahead, fetching)


@inlined
def _cut_partition(
    partition: int, rows: Integers, tables: Integers, batch: Batch, own: Private
) -> int:
    """List a tile's products in `own.products`, and count them.

    The first is of all its lines, with the pages that they share. Then each sequence has its own.
    Each is a range of lines, where their partition starts in `batch.pages`, and a range of pages.
    """
    count, first, common, skipped = 1, 0, PARTITION_PAGES, partition * PARTITION_PAGES
    first_table = tables[0] + skipped
    while first < len(rows):
        last, table = first + 1, tables[first] + skipped
        while last < len(rows) and tables[last] == tables[first]:
            last += 1
        reach = min(max(batch.positions[rows[last - 1]] // WIDTH + 1 - skipped, 0), PARTITION_PAGES)
        own.reach[first:last], own.products[count] = reach, (first, last, table, 0, reach)
        common = min(common, reach)
        # States that share a page share all before it.
        while common and batch.pages[table + common - 1] != batch.pages[first_table + common - 1]:
            common -= 1
        count, first = count + 1, last
    own.products[0] = 0, len(rows), first_table, 0, common
    own.products[1:count, 3] = common
    return count if count > 2 else 1


@kernel
def _conclude(summary: Floats, shared: Shared, row: int, head: int) -> None:
    scale, vectors = inverse_total(summary), shared.queries.shape[1]
    for vector in range(vectors):
        put(shared.attended, row, head * vectors + vector, load(summary[vector]) * scale)
