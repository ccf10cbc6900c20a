"""The stages of a pass but attention. Each call does one range of a stage's rows or outputs."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warmfront.engine.numba.arrays import PIECE_BLOCKS, Batch, Floats, Private, Shared
from warmfront.engine.numba.blocks import Blocks, block_bytes
from warmfront.engine.numba.loops import TILE_ROWS
from warmfront.engine.numba.product import multiply, unpack
from warmfront.engine.numba.runtime import inlined, kernel
from warmfront.engine.numba.vectors import (
    WIDTH,
    address_of,
    at_least,
    at_most,
    exp2,
    load,
    multiply_add,
    splat,
    store,
    total,
)
from warmfront.engine.numba.weights import KEY_NORM, QUERY_NORM, Matrix, Weights

_LOG2_E = math.log2(math.e)
# The largest f16. Values must be finite: a page's stale ones are still multiplied, by zero.
_LARGEST = 65504.0
_FETCHING_TILES = 4
_REPLACE, _ADD = np.True_, np.False_  # Numba would compile a function again for each literal.


@kernel
def embed(
    weights: Weights, matrix: Matrix, batch: Batch, shared: Shared, own: Private, rows: range
) -> None:
    """Multiplying the identity by a block unpacks it, whatever its bits."""
    chunks, block = len(shared.hidden), own.sums[0]
    for row in rows:
        panel, column = divmod(batch.tokens[row], WIDTH)
        for chunk in range(chunks):
            right = _blocks_of(weights, matrix, shared, panel * chunks + chunk)
            for tile in range(len(shared.identity_tiles)):
                sums, left = block[tile * TILE_ROWS :], shared.identity_tiles[tile]
                multiply(sums, True, left, TILE_ROWS, right, matrix.bits, right, (0, 0))
            for depth in range(WIDTH):
                shared.hidden[chunk, row, depth] = block[depth, column]


@kernel
def normalise(weights: Weights, gain: int, shared: Shared, rows: range) -> None:
    for row in rows:
        scale = _inverse_rms(shared.hidden, row, weights.width, weights.epsilon)
        tile, line = divmod(row, TILE_ROWS)
        for chunk in range(len(shared.hidden)):
            normed = load(shared.hidden[chunk, row]) * scale * load(weights.vectors[gain + chunk])
            store(shared.normed_tiles[tile, chunk, line], normed)


@kernel
def project_heads(
    weights: Weights,
    matrix: Matrix,
    layer: int,
    batch: Batch,
    shared: Shared,
    own: Private,
    heads: range,
) -> None:
    """Queries, then keys, then values. The last two go to their pages."""
    query_heads, chunks, _, _ = shared.queries.shape
    rows, key_heads = len(batch.tokens), shared.cache.shape[3]
    sums = own.sums[:chunks]
    for head in heads:
        for chunk in range(chunks):
            panel, stop = head * chunks + chunk, heads.stop * chunks
            _linear(
                sums[chunk],
                _REPLACE,
                shared.normed_tiles,
                rows,
                weights,
                matrix,
                shared,
                own,
                panel,
                stop,
            )
        side, key_head = divmod(head - query_heads, key_heads)
        gain = weights.gains[layer, QUERY_NORM if side < 0 else KEY_NORM]
        for row in range(rows):
            if side < 1:
                _rotate(sums, row, batch.turns[row], weights, gain, own.head)
            for chunk in range(chunks):
                values = load(sums[chunk, row])
                if side < 0:
                    scale = _LOG2_E / math.sqrt(chunks * WIDTH)
                    store(shared.queries[head, chunk, row], values * scale)
                    continue
                store(own.rounded, at_most(at_least(values, -_LARGEST), _LARGEST))
                blocks = shared.cache[layer, side, batch.homes[row], key_head]
                places = shared.places[side, batch.positions[row] % WIDTH, chunk * WIDTH :]
                for at in range(WIDTH):
                    blocks[places[at]] = own.rounded[at]


@kernel
def add_to_hidden(
    weights: Weights,
    matrix: Matrix,
    tiles: NDArray[Any],
    rows: int,
    shared: Shared,
    own: Private,
    panels: range,
) -> None:
    for panel in panels:
        _linear(
            shared.hidden[panel],
            _ADD,
            tiles,
            rows,
            weights,
            matrix,
            shared,
            own,
            panel,
            panels.stop,
        )


@kernel
def expand(
    weights: Weights, matrix: Matrix, rows: int, shared: Shared, own: Private, chunks: range
) -> None:
    """The gated half of the feed-forward layer."""
    for chunk in chunks:
        for side in range(2):
            panel, stop = 2 * chunk + side, 2 * chunks.stop
            _linear(
                own.sums[side],
                _REPLACE,
                shared.normed_tiles,
                rows,
                weights,
                matrix,
                shared,
                own,
                panel,
                stop,
            )
        for row in range(rows):
            gate, up = load(own.sums[0, row]), load(own.sums[1, row])
            inner = gate * up / (exp2(at_most(gate * -_LOG2_E, 100.0)) + 1.0)
            store(shared.inner_tiles[row // TILE_ROWS, chunk, row % TILE_ROWS], inner)


@kernel
def score_tokens(
    weights: Weights, matrix: Matrix, logits: Floats, shared: Shared, own: Private, panels: range
) -> None:
    sums, rows = own.sums[0], len(logits)
    for panel in panels:
        _linear(
            sums,
            _REPLACE,
            shared.normed_tiles,
            rows,
            weights,
            matrix,
            shared,
            own,
            panel,
            panels.stop,
        )
        for row in range(rows):
            store(logits[row, panel], load(sums[row]))


@kernel
def _linear(
    sums: Floats,
    fresh: np.bool_,
    tiles: NDArray[Any],
    rows: int,
    weights: Weights,
    matrix: Matrix,
    shared: Shared,
    own: Private,
    panel: int,
    stop_panel: int,
) -> None:
    """One panel's outputs. The last few tiles share the fetching of the blocks that come next."""
    chunks, tile_count = tiles.shape[1], -(-rows // TILE_ROWS)
    fetching = min(tile_count, _FETCHING_TILES)
    for start in range(0, chunks, PIECE_BLOCKS):
        stop = min(start + PIECE_BLOCKS, chunks)
        right = _blocks_of(weights, matrix, shared, panel * chunks + start)
        ahead = _blocks_of(weights, matrix, shared, panel * chunks + stop)
        more = stop < chunks or panel + 1 < stop_panel
        bits = matrix.bits
        if bits < 16 and tile_count > 1 and tiles.itemsize == 2:
            unpack(own.unpacked, stop - start, right, bits)
            right, bits = Blocks(address_of(own.unpacked), right.table, block_bytes(16)), 16
        for tile in range(tile_count):
            first, left = tile * TILE_ROWS, tiles[tile, start:stop]
            lines, share = (
                min(rows - first, TILE_ROWS),
                (tile + fetching - tile_count, fetching * more),
            )
            multiply(sums[first:], fresh & (start == 0), left, lines, right, bits, ahead, share)
    for row in range(rows if matrix.bias else 0):
        store(sums[row], load(sums[row]) + load(weights.vectors[matrix.bias + panel]))


@inlined
def _blocks_of(weights: Weights, matrix: Matrix, shared: Shared, first: int) -> Blocks:
    address = address_of(weights.blocks) + matrix.offset_bytes + first * block_bytes(matrix.bits)
    return Blocks(address, shared.counting, block_bytes(matrix.bits))


@inlined
def _inverse_rms(chunks: Floats, row: int, width: int, epsilon: float) -> float:
    squares = splat(0.0)
    for chunk in range(len(chunks)):
        squares = multiply_add(load(chunks[chunk, row]), load(chunks[chunk, row]), squares)
    return 1 / math.sqrt(total(squares) / width + epsilon)


@inlined
def _rotate(
    head: Floats, row: int, turns: Floats, weights: Weights, gain: int, twice: Floats
) -> None:
    """Each channel's partner is half a head on, in the head laid out twice."""
    chunks = len(head)
    scale = _inverse_rms(head, row, chunks * WIDTH, weights.epsilon) if gain else 1.0
    for chunk in range(chunks):
        values = load(head[chunk, row])
        if gain:
            values = values * scale * load(weights.vectors[gain + chunk])
        store(twice[chunk * WIDTH :], values)
        store(twice[(chunks + chunk) * WIDTH :], values)
    for chunk in range(chunks):
        values = load(twice[chunk * WIDTH :]) * load(turns[0, chunk])
        partners = load(twice[chunk * WIDTH + chunks * WIDTH // 2 :])
        store(head[chunk, row], multiply_add(partners, load(turns[1, chunk]), values))
