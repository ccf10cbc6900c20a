"""Triton kernels in which a row's result depends on no other row.

Every sum takes its terms in one order, whatever the tiles and however many rows there are. Fused
multiply-adds are spelt out, so that two kernels cannot be compiled to round differently.
"""

# ruff: noqa: N803, N806 (Triton's compile-time arguments are written in capitals)
# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"

import triton
import triton.language as tl

from warmfront.engine.page_memory import PAGE_TOKENS
from warmfront.engine.torch.plan import ITEM_FIELDS, SPAN_TOKENS

PAGE = tl.constexpr(PAGE_TOKENS)
SPAN = tl.constexpr(SPAN_TOKENS)
FIELDS = tl.constexpr(ITEM_FIELDS)
LOG2_E = tl.constexpr(1.4426950408889634)
NO_SCORE = tl.constexpr(-1e30)
TILE_GROUP = tl.constexpr(16)


@triton.jit
def store_rows(
    rows, pool, slots, row_stride, head_stride,
    PAGE_STRIDE: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Put one head of one row's keys or values in its page."""
    row, head, channel = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK)
    slot = tl.load(slots + row)
    target = (slot // PAGE).to(tl.int64) * PAGE_STRIDE + (slot % PAGE * HEADS + head) * SIZE
    data = tl.load(rows + row * row_stride + head * head_stride + channel, mask=channel < SIZE)
    tl.store(pool + target + channel, data, mask=channel < SIZE)


@triton.jit
def _attend_span(
    query, position, last_key, keys, values, table, kv_head, low, high, scale,
    PAGE_STRIDE: tl.constexpr, KV_HEADS: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr,
    BK: tl.constexpr, BV: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
    WINDOW: tl.constexpr, CAP: tl.constexpr,
):  # fmt: skip
    """Unnormalised outputs, the best scores in powers of two, and the sums of the weights.

    A step of keys that a row does not see leaves all three exactly as they were.
    """
    dk, dv = tl.arange(0, BK), tl.arange(0, BV)
    output = tl.zeros((BM, BV), tl.float32)
    best, total = tl.full((BM,), NO_SCORE, tl.float32), tl.zeros((BM,), tl.float32)
    factor = LOG2_E * CAP if CAP > 0 else LOG2_E * scale
    if WINDOW > 0:
        low = tl.maximum(low, tl.maximum(tl.min(position) - WINDOW + 1, 0) // BN * BN)
    for first in range(low, high, BN):
        at = first + tl.arange(0, BN)
        # What lies past the end may be anything, even NaN, so it is not read.
        exists = at < high
        page = tl.load(table + at // PAGE, mask=exists, other=0).to(tl.int64) * PAGE_STRIDE
        place = at % PAGE * KV_HEADS + kv_head
        key = tl.load(
            keys + (page + place * DK)[:, None] + dk[None, :],
            mask=exists[:, None] & (dk < DK)[None, :],
            other=0.0,
        )
        scores = tl.dot(query, tl.trans(key))
        if CAP > 0:
            scores = tl.fma(tl.sigmoid(scores * (2.0 * scale / CAP)), 2.0, -1.0)  # tanh
        seen = exists[None, :] & (at[None, :] <= last_key[:, None])
        if WINDOW > 0:
            seen = seen & (at[None, :] > position[:, None] - WINDOW)
        scores = tl.where(seen, scores, float("-inf"))
        new_best = tl.maximum(best, tl.max(scores, 1) * factor)
        weights = tl.exp2(tl.fma(scores, factor, -new_best[:, None]))
        decay = tl.exp2(best - new_best)
        total = tl.fma(total, decay, tl.sum(weights, 1))
        value = tl.load(
            values + (page + place * DV)[:, None] + dv[None, :],
            mask=exists[:, None] & (dv < DV)[None, :],
            other=0.0,
        )
        output = tl.dot(weights.to(value.dtype), value, output * decay[:, None])
        best = new_best
    return output, best, total


@triton.jit
def _fold(output, best, total, span_output, span_best, span_total):
    new_best = tl.maximum(best, span_best)
    old, new = tl.exp2(best - new_best), tl.exp2(span_best - new_best)
    output = tl.fma(output, old[:, None], span_output * new[:, None])
    return output, new_best, tl.fma(total, old, span_total * new)


@triton.jit
def _normalised(output, best, total, sinks, head, valid, SINKS: tl.constexpr):
    if SINKS:
        sink = tl.load(sinks + head, mask=valid, other=0.0).to(tl.float32)
        total += tl.exp2(tl.fma(sink, LOG2_E, -best))
    return output / tl.maximum(total, 1e-30)[:, None]


@triton.jit
def attend(
    result, partials, queries, keys, values, sinks,
    positions, last_keys, first_partials, item_count, items, scale,
    PAGE_STRIDE: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
    DK: tl.constexpr, DV: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, WINDOW: tl.constexpr, CAP: tl.constexpr,
    SINKS: tl.constexpr, SPLIT: tl.constexpr, SCORES_AT: tl.constexpr,
):  # fmt: skip
    """Work through the plan's items, each for all the heads that share a key head.

    With `SPLIT`, each is one span and leaves partials: outputs, and from `SCORES_AT` the rest.
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    lane, dk, dv = tl.arange(0, BM), tl.arange(0, BK), tl.arange(0, BV)
    count = tl.load(item_count)
    for work in range(tl.program_id(0), count * KV_HEADS, tl.num_programs(0)):
        # The last rows of a prompt have most keys, so they start first.
        item, kv_head = items + (count - 1 - work // KV_HEADS) * FIELDS, work % KV_HEADS
        row, head = tl.load(item) + lane // GROUP, kv_head * GROUP + lane % GROUP
        valid = lane < tl.load(item + 1) * GROUP
        table, low, high = items + tl.load(item + 2), tl.load(item + 3), tl.load(item + 4)
        query = tl.load(
            queries + ((row * HEADS + head) * DK)[:, None] + dk[None, :],
            mask=valid[:, None] & (dk < DK)[None, :],
            other=0.0,
        )
        position = tl.load(positions + row, mask=valid, other=1 << 30)
        last_key = tl.load(last_keys + row, mask=valid, other=-1)
        if SPLIT:
            output, best, total = _attend_span(
                query, position, last_key, keys, values, table, kv_head, low, high, scale,
                PAGE_STRIDE, KV_HEADS, DK, DV, BK, BV, BM, BN, WINDOW, CAP,
            )  # fmt: skip
            own = low <= last_key
            at = (tl.load(first_partials + row, mask=own, other=0) + low // SPAN) * HEADS + head
            wanted = own[:, None] & (dv < DV)[None, :]
            tl.store(partials + (at * DV)[:, None] + dv[None, :], output, mask=wanted)
            tl.store(partials + SCORES_AT + 2 * at, best, mask=own)
            tl.store(partials + SCORES_AT + 2 * at + 1, total, mask=own)
        else:
            output = tl.zeros((BM, BV), tl.float32)
            best, total = tl.full((BM,), NO_SCORE, tl.float32), tl.zeros((BM,), tl.float32)
            if WINDOW > 0:
                low = tl.maximum(tl.min(position) - WINDOW + 1, 0) // SPAN * SPAN
            for start in range(low, high, SPAN):
                span_output, span_best, span_total = _attend_span(
                    query, position, last_key, keys, values, table, kv_head,
                    start, tl.minimum(start + SPAN, high), scale,
                    PAGE_STRIDE, KV_HEADS, DK, DV, BK, BV, BM, BN, WINDOW, CAP,
                )  # fmt: skip
                output, best, total = _fold(output, best, total, span_output, span_best, span_total)
            output = _normalised(output, best, total, sinks, head, valid, SINKS)
            tl.store(
                result + ((row * HEADS + head) * DV)[:, None] + dv[None, :],
                output.to(result.dtype.element_ty),
                mask=valid[:, None] & (dv < DV)[None, :],
            )


@triton.jit
def join_spans(
    result, partials, sinks, last_keys, first_partials,
    HEADS: tl.constexpr, DV: tl.constexpr, BV: tl.constexpr,
    SINKS: tl.constexpr, SCORES_AT: tl.constexpr,
):  # fmt: skip
    """Fold one head's partials for one row, just as `attend` folds a whole row's spans."""
    row, head, dv = tl.program_id(0), tl.program_id(1) + tl.arange(0, 1), tl.arange(0, BV)
    spans, first = (tl.load(last_keys + row) + SPAN) // SPAN, tl.load(first_partials + row)
    output = tl.zeros((1, BV), tl.float32)
    best, total = tl.full((1,), NO_SCORE, tl.float32), tl.zeros((1,), tl.float32)
    for start in range(0, spans, 8):
        for step in tl.static_range(8):  # Unrolled, so that the loads overlap.
            at = (first + start + step) * HEADS + head
            exists = start + step + 0 * head < spans
            span_output = tl.load(
                partials + (at * DV)[:, None] + dv[None, :],
                mask=exists[:, None] & (dv < DV)[None, :],
                other=0.0,
            )
            span_best = tl.load(partials + SCORES_AT + 2 * at, mask=exists, other=NO_SCORE)
            span_total = tl.load(partials + SCORES_AT + 2 * at + 1, mask=exists, other=0.0)
            output, best, total = _fold(output, best, total, span_output, span_best, span_total)
    output = _normalised(output, best, total, sinks, head, head < HEADS, SINKS)
    tl.store(
        result + ((row * HEADS + head) * DV)[:, None] + dv[None, :],
        output.to(result.dtype.element_ty),
        mask=(dv < DV)[None, :],
    )


@triton.jit
def _tile_product(
    inputs, weights, rows, columns,
    K: tl.constexpr, COLUMN_STRIDE: tl.constexpr, DEPTH_STRIDE: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """The depth is never split among programs, which is what makes libraries' sums vary."""
    depth = tl.arange(0, BK)
    left = inputs + rows.to(tl.int64)[:, None] * K + depth[None, :]
    right = weights + columns.to(tl.int64)[None, :] * COLUMN_STRIDE + depth[:, None] * DEPTH_STRIDE
    sums = tl.zeros((BM, BN), tl.float32)
    for done in range(0, K, BK):
        if K % BK == 0:
            sums = tl.dot(tl.load(left), tl.load(right), sums)
        else:
            exists = depth < K - done
            a = tl.load(left, mask=exists[None, :], other=0.0)
            sums = tl.dot(a, tl.load(right, mask=exists[:, None], other=0.0), sums)
        left += BK
        right += BK * DEPTH_STRIDE
    return sums


@triton.jit(do_not_specialize=["row_count"])
def product(
    result, inputs, weights, row_count,
    N: tl.constexpr, K: tl.constexpr, COLUMN_STRIDE: tl.constexpr, DEPTH_STRIDE: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """Programs go down a group of row tiles before they go across, to reuse cached weights."""
    PER_GROUP: tl.constexpr = TILE_GROUP * ((N + BN - 1) // BN)
    first, rank = tl.program_id(0) // PER_GROUP * TILE_GROUP, tl.program_id(0) % PER_GROUP
    height = tl.minimum(tl.cdiv(row_count, BM) - first, TILE_GROUP)
    rows = (first + rank % height) * BM + tl.arange(0, BM)
    columns = rank // height * BN + tl.arange(0, BN)
    sums = _tile_product(
        inputs, weights, rows % row_count, columns % N, K, COLUMN_STRIDE, DEPTH_STRIDE, BM, BN, BK
    )
    tl.store(
        result + rows.to(tl.int64)[:, None] * N + columns[None, :],
        sums.to(result.dtype.element_ty),
        mask=(rows < row_count)[:, None] & (columns < N)[None, :],
    )


@triton.jit
def expert_product(
    result, inputs, weights, order, bounds,
    EXPERTS: tl.constexpr, BE: tl.constexpr, PICKS_PER_INPUT: tl.constexpr,
    N: tl.constexpr, K: tl.constexpr,
    EXPERT_STRIDE: tl.constexpr, COLUMN_STRIDE: tl.constexpr, DEPTH_STRIDE: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """`order` sorts the router's picks by expert, and `bounds` says where each expert's begin."""
    tile, experts = tl.program_id(0), tl.arange(0, BE)
    starts = tl.load(bounds + experts, mask=experts < EXPERTS, other=0)
    stops = tl.load(bounds + experts + 1, mask=experts < EXPERTS, other=0)
    tiles = tl.cdiv(stops - starts, BM)
    is_before = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(is_before.to(tl.int32))
    if expert < EXPERTS:
        skipped = tile - tl.sum(tl.where(is_before, tiles, 0))
        at = tl.load(bounds + expert) + skipped * BM + tl.arange(0, BM)
        valid = at < tl.load(bounds + expert + 1)
        picks = tl.load(order + at, mask=valid, other=0)
        columns = tl.program_id(1) * BN + tl.arange(0, BN)
        sums = _tile_product(
            inputs, weights + expert.to(tl.int64) * EXPERT_STRIDE, picks // PICKS_PER_INPUT,
            columns % N, K, COLUMN_STRIDE, DEPTH_STRIDE, BM, BN, BK,
        )  # fmt: skip
        tl.store(
            result + picks.to(tl.int64)[:, None] * N + columns[None, :],
            sums.to(result.dtype.element_ty),
            mask=valid[:, None] & (columns < N)[None, :],
        )


@triton.jit
def delta_rule(
    result, queries, keys, values, decays, betas, states,
    append_rows, append_counts, recurrent_rows,
    STATE_STRIDE: tl.constexpr, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr,
    DK: tl.constexpr, DV: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
):  # fmt: skip
    """The gated delta rule over one append's tokens in turn, for some columns of one head."""
    append, head = tl.program_id(0), tl.program_id(1)
    dk, dv = tl.arange(0, BK), tl.program_id(2) * BV + tl.arange(0, BV)
    first, count = tl.load(append_rows + append), tl.load(append_counts + append)
    if count > 0:
        own = states + tl.load(recurrent_rows + first).to(tl.int64) * STATE_STRIDE
        cells = own + (head * DK + dk[:, None]) * DV + dv[None, :]
        exists = (dk < DK)[:, None] & (dv < DV)[None, :]
        state = tl.load(cells, mask=exists, other=0.0)
        for row in tl.range(first, first + count, loop_unroll_factor=1):
            key_at = (row * KEY_HEADS + head // (HEADS // KEY_HEADS)) * DK + dk
            key = tl.load(keys + key_at, mask=dk < DK, other=0.0)
            query = tl.load(queries + key_at, mask=dk < DK, other=0.0)
            at = row * HEADS + head
            value = tl.load(values + at * DV + dv, mask=dv < DV, other=0.0)
            state *= tl.load(decays + at)
            change = (value - tl.sum(state * key[:, None], 0)) * tl.load(betas + at)
            state = tl.fma(key[:, None], change[None, :], state)
            tl.store(result + at * DV + dv, tl.sum(state * query[:, None], 0), mask=dv < DV)
        tl.store(cells, state, mask=exists)
