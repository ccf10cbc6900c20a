"""The stages of a pass but attention. Each call does one range of a stage's rows or outputs."""

import math

from warmfront.engine.numba.arrays import Batch, Floats, Private, Shared
from warmfront.engine.numba.linear import ADD, REPLACE, Linear, apply, squares_from
from warmfront.engine.numba.loops import TILE_ROWS
from warmfront.engine.numba.product import multiply
from warmfront.engine.numba.runtime import inlined, kernel
from warmfront.engine.numba.vectors import (
    WIDTH,
    at_least,
    at_most,
    exp2,
    load,
    multiply_add,
    splat,
    store,
    total,
)
from warmfront.engine.numba.weights import KEY_NORM, QUERY_NORM, Weights

_LOG2_E = math.log2(math.e)
# The largest f16. Values must be finite: a page's stale ones are still multiplied, by zero.
_LARGEST = 65504.0


@kernel
def embed(table: Linear, batch: Batch, shared: Shared, own: Private, rows: range) -> None:
    """Multiplying the identity by a square unpacks it, whatever its bits."""
    square = own.sums[0]
    for row in rows:
        panel, column = divmod(batch.tokens[row], WIDTH)
        for chunk in range(len(shared.hidden)):
            right = squares_from(table, panel, chunk)
            for tile in range(len(shared.identity_tiles)):
                sums, left = square[tile * TILE_ROWS :], shared.identity_tiles[tile]
                multiply(sums, True, left, TILE_ROWS, right, table.bits, right, (0, 0))
            for depth in range(WIDTH):
                shared.hidden[chunk, row, depth] = square[depth, column]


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
    linear: Linear,
    weights: Weights,
    layer: int,
    batch: Batch,
    shared: Shared,
    own: Private,
    heads: range,
) -> None:
    """Queries, then keys, then values. The last two go to their pages."""
    query_heads, chunks, _, _ = shared.queries.shape
    sums = own.sums[:chunks]
    for head in heads:
        for chunk in range(chunks):
            apply(linear, head * chunks + chunk, heads.stop * chunks, sums[chunk], REPLACE)
        side, key_head = divmod(head - query_heads, shared.cache.shape[3])
        gain = weights.gains[layer, QUERY_NORM if side < 0 else KEY_NORM]
        for row in range(linear.rows):
            if side < 1:
                _rotate(sums, row, batch.turns[row], weights, gain, own.head)
            for chunk in range(chunks):
                values = load(sums[chunk, row])
                if side < 0:
                    scale = _LOG2_E / math.sqrt(chunks * WIDTH)
                    store(shared.queries[head, chunk, row], values * scale)
                    continue
                store(own.rounded, at_most(at_least(values, -_LARGEST), _LARGEST))
                squares = shared.cache[layer, side, batch.homes[row], key_head]
                places = shared.places[side, batch.positions[row] % WIDTH, chunk * WIDTH :]
                for at in range(WIDTH):
                    squares[places[at]] = own.rounded[at]


@kernel
def add_to_hidden(linear: Linear, shared: Shared, panels: range) -> None:
    for panel in panels:
        apply(linear, panel, panels.stop, shared.hidden[panel], ADD)


@kernel
def expand(linear: Linear, shared: Shared, own: Private, chunks: range) -> None:
    """The gated half of the feed-forward layer."""
    for chunk in chunks:
        for side in range(2):
            apply(linear, 2 * chunk + side, 2 * chunks.stop, own.sums[side], REPLACE)
        for row in range(linear.rows):
            gate, up = load(own.sums[0, row]), load(own.sums[1, row])
            inner = gate * up / (exp2(at_most(gate * -_LOG2_E, 100.0)) + 1.0)
            store(shared.inner_tiles[row // TILE_ROWS, chunk, row % TILE_ROWS], inner)


@kernel
def score_tokens(linear: Linear, logits: Floats, own: Private, panels: range) -> None:
    for panel in panels:
        apply(linear, panel, panels.stop, own.sums[0], REPLACE)
        for row in range(linear.rows):
            store(logits[row, panel], load(own.sums[0, row]))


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
