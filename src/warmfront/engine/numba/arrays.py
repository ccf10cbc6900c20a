"""All that a pass reads and writes. A row of numbers is cut into *chunks* of 32, the last axis."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from warmfront.engine.base import Feed
from warmfront.engine.memory import reserve
from warmfront.engine.numba.loops import TILE_ROWS
from warmfront.engine.numba.squares import SQUARE_VALUES, places
from warmfront.engine.numba.vectors import BF16, F16, WIDTH
from warmfront.models.architecture import DecoderConfig

Floats = NDArray[np.float32]
Integers = NDArray[np.int32]

SPAN_PAGES = 16
"""Attention takes so many pages at a time. Another number would round differently."""
PIECE_SQUARES = 128
"""So many squares of weights stay in a core's own cache while every tile passes over them."""
RUN_ROWS = 48
"""So many rows attend together."""
_SPLIT_ROWS = 12


class Batch(NamedTuple):
    """A pass has a row for each token. Those whose logits are wanted come first."""

    tokens: Integers
    positions: Integers
    homes: Integers
    """The page that takes each row's key and value."""
    turns: Floats
    """For each row, the cosines and the signed sines that rotate a head."""
    logits: Floats
    """The result, for each wanted row."""
    in_order: Integers
    """The rows, a sequence at a time."""
    tables: Integers
    """In that order, where each row's sequence starts in `pages`."""
    pages: Integers
    unrelated: bool
    """Whether some sequences do not begin with the same page."""
    split_spans: int
    """A pass with too few rows to share out is *split* by its spans: this many, or else 0."""


class Shared(NamedTuple):
    """What stages hand to each other. `tiles` are laid out for `multiply`."""

    hidden: Floats
    """By chunk, then row."""
    normed_tiles: NDArray[Any]
    queries: Floats
    """By head, chunk and row."""
    span_summaries: Floats
    """In a split pass, by span, row and head."""
    attended_tiles: NDArray[Any]
    inner_tiles: NDArray[Any]
    cache: NDArray[Any]
    """By layer, key or value, page and head: a square for each chunk. Keys have a column for each
    token, and values a row."""
    places: NDArray[np.uint16]
    """Where those squares hold each channel, by key or value and by token."""
    identity_tiles: NDArray[Any]
    counting: Integers
    """The table of squares that follow each other."""


class Private(NamedTuple):
    """One thread's scratch space."""

    sums: Floats
    unpacked: NDArray[Any]
    head: Floats
    rounded: NDArray[Any]
    query_tiles: NDArray[Any]
    scores: Floats
    weight_tile: NDArray[Any]
    summaries: Floats
    """Each query's softmax so far."""
    span_summaries: Floats
    """Those of the present span and tile, by chunk and then line."""
    rows: Integers
    heads: Integers
    tables: Integers
    """With `rows` and `heads`, whose each query is."""
    pieces: NDArray[np.int64]
    reach: Integers
    """How many of the span's pages each line of the tile is multiplied with."""


def batch_of(feeds: Sequence[Feed], frequencies: NDArray[Any], vocabulary: int) -> Batch:
    """The feeds' states must have been extended already."""
    tokens: list[int] = []
    positions: list[int] = []
    unwanted: list[bool] = []
    pages: list[int] = []
    homes, tables = [], []
    for feed in feeds:
        count, state = len(feed.tokens), feed.state
        own = range(state.length - count, state.length)
        tokens += feed.tokens
        positions += own
        homes += [state.pages[position // WIDTH] for position in own]
        unwanted += [True] * (count - feed.logit_rows) + [False] * feed.logit_rows
        tables += [len(pages)] * count
        pages += state.pages
    order = np.argsort(unwanted, kind="stable")
    rows = np.array([tokens, positions, homes], np.int32).take(order, axis=1)
    angles = rows[1, :, None] * frequencies
    cosines, sines = np.cos(angles), np.sin(angles)
    turns = np.concatenate([cosines, cosines, -sines, sines], axis=1, dtype=np.float32)
    spans = max(positions) // (SPAN_PAGES * WIDTH) + 1
    return Batch(
        rows[0],
        rows[1],
        rows[2],
        turns.reshape(len(order), 2, -1, WIDTH),
        np.empty((unwanted.count(False), -(-vocabulary // WIDTH), WIDTH), np.float32),
        order.argsort().astype(np.int32),
        np.array(tables, np.int32),
        np.array(pages + [0] * 2 * SPAN_PAGES, np.int32),  # Fetching ahead looks past the end.
        len({feed.state.pages[0] for feed in feeds}) > 1,
        spans if spans > 1 and len(order) <= _SPLIT_ROWS else 0,
    )


def allocate(
    config: DecoderConfig,
    most_rows: int,
    pool: NDArray[np.uint8],
    threads: int,
    in_bf16: bool,
) -> tuple[Shared, list[Private]]:
    computed, stored = (BF16, BF16) if in_bf16 else (np.float32, F16)
    tiles, head_chunks = -(-most_rows // TILE_ROWS), config.head_dim // WIDTH
    rows, heads = tiles * TILE_ROWS, config.num_attention_heads
    hidden, inner = (-(-size // WIDTH) for size in (config.hidden_size, config.intermediate_size))
    identity = np.eye(
        -(-WIDTH // TILE_ROWS) * TILE_ROWS, WIDTH, dtype="bfloat16" if in_bf16 else "f"
    )
    pages = -1, config.num_key_value_heads, head_chunks * SQUARE_VALUES
    order = [
        np.array([places(in_bf16).T, places(in_bf16)]) + chunk * SQUARE_VALUES
        for chunk in range(head_chunks)
    ]
    cache = pool.view(stored).reshape(config.num_hidden_layers, 2, *pages)
    spans = -(-cache.shape[2] // SPAN_PAGES)
    shared = Shared(
        hidden=_zeros(hidden, rows),
        normed_tiles=_zeros(tiles, hidden, TILE_ROWS, dtype=computed),
        queries=_zeros(heads, head_chunks, rows),
        span_summaries=_zeros(spans, _SPLIT_ROWS, heads, head_chunks + 2),
        attended_tiles=_zeros(tiles, heads * head_chunks, TILE_ROWS, dtype=computed),
        inner_tiles=_zeros(tiles, inner, TILE_ROWS, dtype=computed),
        cache=cache,
        places=np.ascontiguousarray(np.concatenate(order, axis=-1)),
        identity_tiles=identity.view(computed).reshape(-1, 1, TILE_ROWS, WIDTH),
        counting=np.arange(max(hidden, inner, heads * head_chunks), dtype=np.int32),
    )
    run_queries = RUN_ROWS * heads // config.num_key_value_heads
    private = [
        Private(
            sums=_zeros(max(head_chunks, 2), rows),
            unpacked=_zeros(PIECE_SQUARES, WIDTH, dtype=stored),
            head=_zeros(2 * head_chunks).ravel(),
            rounded=_zeros(dtype=stored),
            query_tiles=_zeros(
                -(-run_queries // TILE_ROWS), head_chunks, TILE_ROWS, dtype=computed
            ),
            scores=_zeros(SPAN_PAGES, TILE_ROWS),
            weight_tile=_zeros(SPAN_PAGES, TILE_ROWS, dtype=computed),
            summaries=_zeros(run_queries, head_chunks + 2),
            span_summaries=_zeros(head_chunks + 2, TILE_ROWS),
            rows=np.zeros(run_queries, np.int32),
            heads=np.zeros(run_queries, np.int32),
            tables=np.zeros(run_queries, np.int32),
            pieces=np.zeros((TILE_ROWS + 1, 5), np.int64),
            reach=_zeros(dtype=np.int32),
        )
        for _ in range(threads)
    ]
    return shared, private


def _zeros(*shape: int, dtype: DTypeLike = np.float32) -> NDArray[Any]:
    """Chunks that begin on a cache line."""
    size_bytes = math.prod(shape) * WIDTH * np.dtype(dtype).itemsize
    return reserve(size_bytes).view(dtype).reshape(*shape, WIDTH)
