"""The stages of a pass but attention. Each call does one range of a stage's rows or outputs."""

import math

from warmfront.engine.numba.arrays import Batch, Floats, Private, Shared
from warmfront.engine.numba.integer_blocks import FLOATS
from warmfront.engine.numba.integer_product import multiply_integers
from warmfront.engine.numba.linear import ADD, REPLACE, Linear, apply, blocks_from, put
from warmfront.engine.numba.loops import TILE_ROWS
from warmfront.engine.numba.product import multiply
from warmfront.engine.numba.runtime import inlined, kernel
from warmfront.engine.numba.vectors import (
    WIDTH,
    at_least,
    at_most,
    exp2,
    largest,
    load,
    multiply_add,
    splat,
    store,
    total,
)
from warmfront.engine.numba.weights import KEY_NORM, QUERY_NORM, Weights

_LOG2_E = math.log2(math.e)


@kernel
def embed(table: Linear, batch: Batch, shared: Shared, own: Private, rows: range) -> None:
    """Multiplying the identity by a block unpacks it, whatever its format."""
    block = own.sums[0]
    for row in rows:
        panel, column = divmod(batch.tokens[row], WIDTH)
        offset_bytes, form = table.panels[panel]
        for vector in range(len(shared.hidden)):
            if form == FLOATS:
                right = blocks_from(table, panel, vector)
                for tile in range(len(shared.identity_tiles)):
                    sums, left = block[tile * TILE_ROWS :], shared.identity_tiles[tile]
                    multiply(sums, True, left, TILE_ROWS, right, right, (0, 0))
            else:
                for depth in range(WIDTH):
                    store(block[depth], 0.0)
                start, only = table.address + offset_bytes, range(vector, vector + 1)
                multiply_integers(block, shared.integer_identity, len(block[0]), start, form, only)
            for depth in range(WIDTH):
                shared.hidden[vector, row, depth] = block[depth, column]


@kernel
def normalise(weights: Weights, gain: int, shared: Shared, rows: range) -> None:
    for row in rows:
        scale = _inverse_rms(shared.hidden, row, weights.width, weights.epsilon)
        for vector in range(len(shared.hidden)):
            normed = load(shared.hidden[vector, row]) * scale * load(weights.vectors[gain + vector])
            put(shared.normed, row, vector, normed)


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
    query_heads, vectors, _, _ = shared.queries.shape
    sums = own.sums[:vectors]
    for head in heads:
        for vector in range(vectors):
            apply(linear, head * vectors + vector, heads.stop * vectors, sums[vector], REPLACE)
        side, key_head = divmod(head - query_heads, shared.cache.shape[3])
        gain = weights.gains[layer, QUERY_NORM if side < 0 else KEY_NORM]
        for row in range(linear.rows):
            if side < 1:
                _rotate(sums, row, batch.turns[row], weights, gain, own.head)
            for vector in range(vectors):
                values = load(sums[vector, row])
                if side < 0:
                    scale = _LOG2_E / math.sqrt(vectors * WIDTH)
                    store(shared.queries[head, vector, row], values * scale)
                    continue
                if largest(at_least(at_least(values, values * -1.0), 0.0)) > shared.largest:
                    batch.overflowed[row] = True
                # They must be finite: a page's stale values are still multiplied, by zero.
                store(own.rounded, at_most(at_least(values, -shared.largest), shared.largest))
                blocks = shared.cache[layer, side, batch.write_pages[row], key_head]
                places = shared.places[side, batch.positions[row] % WIDTH, vector * WIDTH :]
                for at in range(WIDTH):
                    blocks[places[at]] = own.rounded[at]


@kernel
def add_to_hidden(linear: Linear, shared: Shared, panels: range) -> None:
    for panel in panels:
        apply(linear, panel, panels.stop, shared.hidden[panel], ADD)


@kernel
def expand(linear: Linear, shared: Shared, own: Private, vectors: range) -> None:
    """The gated half of the feed-forward layer."""
    for vector in vectors:
        for side in range(2):
            apply(linear, 2 * vector + side, 2 * vectors.stop, own.sums[side], REPLACE)
        for row in range(linear.rows):
            gate, up = load(own.sums[0, row]), load(own.sums[1, row])
            inner = gate * up / (exp2(at_most(gate * -_LOG2_E, 100.0)) + 1.0)
            put(shared.inner, row, vector, inner)


@kernel
def score_tokens(linear: Linear, logits: Floats, own: Private, panels: range) -> None:
    for panel in panels:
        apply(linear, panel, panels.stop, own.sums[0], REPLACE)
        for row in range(linear.rows):
            store(logits[row, panel], load(own.sums[0, row]))


@inlined
def _inverse_rms(vectors: Floats, row: int, width: int, epsilon: float) -> float:
    sums = splat(0.0)
    for vector in range(len(vectors)):
        sums = multiply_add(load(vectors[vector, row]), load(vectors[vector, row]), sums)
    return 1 / math.sqrt(total(sums) / width + epsilon)


@inlined
def _rotate(
    head: Floats, row: int, turns: Floats, weights: Weights, gain: int, twice: Floats
) -> None:
    """Each channel's partner is half a head on, in the head laid out twice."""
    vectors = len(head)
    scale = _inverse_rms(head, row, vectors * WIDTH, weights.epsilon) if gain else 1.0
    for vector in range(vectors):
        values = load(head[vector, row])
        if gain:
            values = values * scale * load(weights.vectors[gain + vector])
        store(twice[vector * WIDTH :], values)
        store(twice[(vectors + vector) * WIDTH :], values)
    for vector in range(vectors):
        values = load(twice[vector * WIDTH :]) * load(turns[0, vector])
        partners = load(twice[vector * WIDTH + vectors * WIDTH // 2 :])
        store(head[vector, row], multiply_add(partners, load(turns[1, vector]), values))
