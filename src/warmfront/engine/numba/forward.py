"""A whole forward pass, as each of its threads runs it, without Python in between."""

from warmfront.engine.numba.arrays import Batch, Private, Shared
from warmfront.engine.numba.attention import attend
from warmfront.engine.numba.layers import (
    add_to_hidden,
    embed,
    expand,
    normalise,
    project_heads,
    score_tokens,
)
from warmfront.engine.numba.loops import TILE_ROWS
from warmfront.engine.numba.runtime import entry_point, inlined, kernel
from warmfront.engine.numba.tickets import Counters, draw, finish, wait_for
from warmfront.engine.numba.weights import (
    ATTENTION_NORM,
    ATTENTION_OUT,
    DOWN,
    EMBEDDINGS,
    FFN_NORM,
    GATE_UP,
    HEAD,
    OUTPUT_NORM,
    QKV,
    Matrix,
    Weights,
)

_EMBED, _NORM, _PROJECT, _ATTEND, _MIX, _NORM_AGAIN, _EXPAND, _CONTRACT, _LAST_NORM, _SCORE = range(
    10
)
_LAYER_STAGES = _LAST_NORM - _NORM
# Few rows wait on memory, which streams best in long parts. Many share out best in short ones.
_FEW_ROWS = 4 * TILE_ROWS
_SHORT_PARTS = 3
_ATTENDING_ROWS = 32


@entry_point
def forward(
    weights: Weights, batch: Batch, shared: Shared, own: Private, threads: int, counters: Counters
) -> None:
    """Returns once the pass is done, by this thread or by others."""
    last_layer = len(weights.matrices) - 2
    ticket, first_ticket = draw(counters), 0
    for step in range(-1, (last_layer + 1) * _LAYER_STAGES + 2):
        layer = min(max(step, 0) // _LAYER_STAGES, last_layer)
        stage = step - layer * _LAYER_STAGES + _NORM
        # Once the last keys and values are stored, only the wanted rows have a use.
        rows = len(batch.logits) if layer == last_layer and stage > _PROJECT else len(batch.tokens)
        size = _size(stage, rows, weights, batch, shared) if rows else 0
        parts = min(size, threads * _parts_each(stage, rows, size // threads, batch))
        while ticket < first_ticket + parts:
            wait_for(counters, first_ticket)
            part = ticket - first_ticket
            share = range(size * part // parts, size * (part + 1) // parts)
            _run(stage, layer, rows, share, weights, batch, shared, own)
            finish(counters)
            ticket = draw(counters)
        first_ticket += parts
    wait_for(counters, first_ticket)


@kernel
def _size(stage: int, rows: int, weights: Weights, batch: Batch, shared: Shared) -> int:
    """How many things a stage does that threads can do apart."""
    key_heads: int = shared.cache.shape[3]
    if stage == _PROJECT:
        return len(shared.queries) + 2 * key_heads
    if stage == _ATTEND:
        return len(batch.tokens) * key_heads
    if stage in (_MIX, _CONTRACT):
        return len(shared.hidden)
    if stage == _EXPAND:
        return len(shared.inner_tiles[0])
    return len(batch.logits[0]) if stage == _SCORE else rows


@kernel
def _parts_each(stage: int, rows: int, size_each: int, batch: Batch) -> int:
    if stage == _ATTEND and (len(batch.tokens) > _FEW_ROWS or batch.unrelated):
        return max(_SHORT_PARTS, size_each // _ATTENDING_ROWS)  # Their contexts differ.
    return 1 if rows <= _FEW_ROWS else _SHORT_PARTS


@inlined
def _run(
    stage: int,
    layer: int,
    rows: int,
    share: range,
    weights: Weights,
    batch: Batch,
    shared: Shared,
    own: Private,
) -> None:
    after = len(weights.matrices) - 1
    if stage == _EMBED:
        embed(weights, _matrix(weights, after, EMBEDDINGS), batch, shared, own, share)
    elif stage == _NORM:
        normalise(weights, weights.gains[layer, ATTENTION_NORM], shared, share)
    elif stage == _PROJECT:
        project_heads(weights, _matrix(weights, layer, QKV), layer, batch, shared, own, share)
    elif stage == _ATTEND:
        attend(layer, rows, batch, shared, own, share)
    elif stage == _MIX:
        matrix = _matrix(weights, layer, ATTENTION_OUT)
        add_to_hidden(weights, matrix, shared.attended_tiles, rows, shared, own, share)
    elif stage == _NORM_AGAIN:
        normalise(weights, weights.gains[layer, FFN_NORM], shared, share)
    elif stage == _EXPAND:
        expand(weights, _matrix(weights, layer, GATE_UP), rows, shared, own, share)
    elif stage == _CONTRACT:
        add_to_hidden(
            weights, _matrix(weights, layer, DOWN), shared.inner_tiles, rows, shared, own, share
        )
    elif stage == _LAST_NORM:
        normalise(weights, weights.gains[after, OUTPUT_NORM], shared, share)
    else:
        score_tokens(weights, _matrix(weights, after, HEAD), batch.logits, shared, own, share)


@kernel
def _matrix(weights: Weights, layer: int, role: int) -> Matrix:
    offset_bytes, bits, bias = weights.matrices[layer, role]
    return Matrix(offset_bytes, bits, bias)
