"""A whole forward pass, as each of its threads runs it, without Python in between."""

from warmfront.engine.numba.arrays import Batch, Private, Shared
from warmfront.engine.numba.attention import attend, join_partitions
from warmfront.engine.numba.layers import (
    add_to_hidden,
    embed,
    expand,
    normalise,
    project_heads,
    score_tokens,
)
from warmfront.engine.numba.linear import Linear
from warmfront.engine.numba.loops import TILE_ROWS
from warmfront.engine.numba.runtime import entry_point, inlined, kernel
from warmfront.engine.numba.tasks import Counters, draw, finish, wait_for
from warmfront.engine.numba.vectors import address_of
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
    Weights,
)

_EMBED = 0
_NORM, _PROJECT, _ATTEND, _JOIN, _MIX, _NORM_AGAIN, _EXPAND, _CONTRACT = range(1, 9)  # Each layer.
_LAST_NORM, _SCORE = 9, 10
# Which matrix or gain each stage takes.
_ROLES = (
    EMBEDDINGS,
    *(ATTENTION_NORM, QKV, 0, 0, ATTENTION_OUT, FFN_NORM, GATE_UP, DOWN),
    *(OUTPUT_NORM, HEAD),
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
    task, first_task = draw(counters), 0
    for step in range(-1, (last_layer + 1) * _LAYER_STAGES + 2):
        layer = min(max(step, 0) // _LAYER_STAGES, last_layer)
        stage = step - layer * _LAYER_STAGES + _NORM
        # Once the last keys and values are stored, only the wanted rows have a use.
        rows = len(batch.logits) if layer == last_layer and stage > _PROJECT else len(batch.tokens)
        size = _size(stage, rows, batch, shared) if rows else 0
        parts = min(size, threads * _parts_each(stage, rows, size // threads, batch))
        while task < first_task + parts:
            wait_for(counters, first_task)
            part = task - first_task
            share = range(size * part // parts, size * (part + 1) // parts)
            _run(stage, layer, rows, share, weights, batch, shared, own)
            finish(counters)
            task = draw(counters)
        first_task += parts
    wait_for(counters, first_task)


@kernel
def _size(stage: int, rows: int, batch: Batch, shared: Shared) -> int:
    """How many things a stage does that threads can do apart."""
    key_heads: int = shared.cache.shape[3]
    if stage == _PROJECT:
        return len(shared.queries) + 2 * key_heads
    if stage == _ATTEND:
        return (batch.split_partitions or len(batch.tokens)) * key_heads
    if stage == _JOIN:
        return rows * len(shared.queries) if batch.split_partitions else 0
    if stage in (_MIX, _CONTRACT):
        return len(shared.hidden)
    if stage == _EXPAND:
        return int(shared.inner.floats.shape[1])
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
    if stage == _ATTEND:
        attend(layer, rows, batch, shared, own, share)
    elif stage == _JOIN:
        join_partitions(batch, shared, own, share)
    elif stage in (_NORM, _NORM_AGAIN, _LAST_NORM):
        normalise(weights, weights.gains[_role(stage, layer)], shared, share)
    else:
        linear = _linear(stage, layer, rows, weights, shared)
        if stage == _EMBED:
            embed(linear, batch, shared, own, share)
        elif stage == _PROJECT:
            project_heads(linear, weights, layer, batch, shared, own, share)
        elif stage == _EXPAND:
            expand(linear, shared, own, share)
        elif stage == _SCORE:
            score_tokens(linear, batch.logits, own, share)
        else:
            add_to_hidden(linear, shared, share)


@kernel
def _linear(stage: int, layer: int, rows: int, weights: Weights, shared: Shared) -> Linear:
    first_panel, bias = weights.matrices[_role(stage, layer)]
    inputs = shared.inner if stage == _CONTRACT else shared.normed
    inputs = shared.attended if stage == _MIX else inputs
    biases = weights.vectors[bias:] if bias else weights.vectors[:0]
    panels = weights.panels[first_panel:]
    return Linear(inputs, rows, address_of(weights.blocks), panels, biases, shared.counting)


@kernel
def _role(stage: int, layer: int) -> tuple[int, int]:
    """Where `Weights` has a stage's matrix or gain."""
    return layer if _NORM <= stage < _LAST_NORM else -1, _ROLES[stage]
