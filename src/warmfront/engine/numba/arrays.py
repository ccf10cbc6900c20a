"""All that a pass reads and writes. A row of numbers is cut into *vectors* of 32, the last axis."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from warmfront.engine.base import Feed
from warmfront.engine.numba.blocks import BLOCK_VALUES, places
from warmfront.engine.numba.integer_blocks import (
    ACTIVATION,
    FLOATS,
    INTEGER_TILE_ROWS,
    integer_identity,
)
from warmfront.engine.numba.loops import TILE_ROWS
from warmfront.engine.numba.vectors import BF16, F16, WIDTH
from warmfront.engine.page_memory import reserve
from warmfront.models.architecture import DecoderConfig

Floats = NDArray[np.float32]
Integers = NDArray[np.int32]

PARTITION_PAGES = 16
"""Attention takes so many pages at a time. Another number would round differently."""
DEPTH_BLOCKS = 128
"""So many blocks of weights stay in a core's own cache while every tile passes over them."""
GROUP_ROWS = 48
"""So many rows attend together."""
_SPLIT_ROWS = 12
_LARGEST_F16, _LARGEST_BF16 = 65504.0, 255 * 2.0**120


class Batch(NamedTuple):
    """A pass has a row for each token. Those whose logits are wanted come first."""

    tokens: Integers
    positions: Integers
    write_pages: Integers
    """The page that takes each row's key and value."""
    turns: Floats
    """For each row, the cosines and the signed sines that rotate a head."""
    logits: Floats
    """The result, for each wanted row."""
    overflowed: NDArray[np.bool_]
    """Set for each row that has a key or value too large for the cache."""
    in_order: Integers
    """The rows, a sequence at a time."""
    tables: Integers
    """In that order, where each row's sequence starts in `pages`."""
    pages: Integers
    unrelated: bool
    """Whether some sequences do not begin with the same page."""
    split_partitions: int
    """A pass with too few rows to share out is *split* by its partitions: this many, or else 0."""


class Activations(NamedTuple):
    """A linear layer's input, by tile, vector and row. A form that no weight takes has no tiles."""

    floats: NDArray[Any]
    integers: NDArray[np.uint8]


class Shared(NamedTuple):
    """What stages hand to each other."""

    hidden: Floats
    """By vector, then row."""
    normed: Activations
    queries: Floats
    """By head, vector and row."""
    partition_summaries: Floats
    """In a split pass, by partition, row and head."""
    attended: Activations
    inner: Activations
    cache: NDArray[Any]
    """By layer, key or value, page and head: a block for each vector. Keys have a column for each
    token, and values a row."""
    places: NDArray[np.uint16]
    """Where those blocks hold each channel, by key or value and by token."""
    largest: float
    """Of the values that `cache` can hold."""
    identity_tiles: NDArray[Any]
    integer_identity: NDArray[np.uint8]
    counting: Integers
    """The table of blocks that follow each other."""


class Private(NamedTuple):
    """One thread's scratch space."""

    sums: Floats
    head: Floats
    rounded: NDArray[Any]
    query_tiles: NDArray[Any]
    scores: Floats
    weight_tile: NDArray[Any]
    summaries: Floats
    """Each query's softmax so far."""
    partition_summaries: Floats
    """Those of the present partition and tile, by vector and then line."""
    rows: Integers
    heads: Integers
    tables: Integers
    """With `rows` and `heads`, whose each query is."""
    products: NDArray[np.int64]
    reach: Integers
    """How many of the partition's pages each line of the tile is multiplied with."""


def batch_of(feeds: Sequence[Feed], frequencies: NDArray[Any], vocabulary: int) -> Batch:
    """The feeds' states must have been extended already."""
    tokens: list[int] = []
    positions: list[int] = []
    unwanted: list[bool] = []
    pages: list[int] = []
    write_pages, tables = [], []
    for feed in feeds:
        count, state = len(feed.tokens), feed.state
        own = range(state.length - count, state.length)
        tokens += feed.tokens
        positions += own
        write_pages += [state.pages[position // WIDTH] for position in own]
        unwanted += [True] * (count - feed.logit_rows) + [False] * feed.logit_rows
        tables += [len(pages)] * count
        pages += state.pages
    order = np.argsort(unwanted, kind="stable")
    rows = np.array([tokens, positions, write_pages], np.int32).take(order, axis=1)
    angles = rows[1, :, None] * frequencies
    cosines, sines = np.cos(angles), np.sin(angles)
    turns = np.concatenate([cosines, cosines, -sines, sines], axis=1, dtype=np.float32)
    partitions = max(positions) // (PARTITION_PAGES * WIDTH) + 1
    return Batch(
        rows[0],
        rows[1],
        rows[2],
        turns.reshape(len(order), 2, -1, WIDTH),
        np.empty((unwanted.count(False), -(-vocabulary // WIDTH), WIDTH), np.float32),
        np.zeros(len(order), np.bool_),
        order.argsort().astype(np.int32),
        np.array(tables, np.int32),
        np.array(pages + [0] * 2 * PARTITION_PAGES, np.int32),  # Fetching ahead looks past the end.
        len({feed.state.pages[0] for feed in feeds}) > 1,
        partitions if partitions > 1 and len(order) <= _SPLIT_ROWS else 0,
    )


def allocate(
    config: DecoderConfig,
    most_rows: int,
    pool: NDArray[np.uint8],
    threads: int,
    in_bf16: bool,
    formats: set[int],
) -> tuple[Shared, list[Private]]:
    computed, stored = (BF16, BF16) if in_bf16 else (np.float32, F16)
    tiles, head_vectors = -(-most_rows // TILE_ROWS), config.head_dim // WIDTH
    rows, heads = tiles * TILE_ROWS, config.num_attention_heads
    hidden, inner = (-(-size // WIDTH) for size in (config.hidden_size, config.intermediate_size))
    identity = np.eye(
        -(-WIDTH // TILE_ROWS) * TILE_ROWS, WIDTH, dtype="bfloat16" if in_bf16 else "f"
    )
    pages = -1, config.num_key_value_heads, head_vectors * BLOCK_VALUES
    order = [
        np.array([places(in_bf16).T, places(in_bf16)]) + vector * BLOCK_VALUES
        for vector in range(head_vectors)
    ]
    cache = pool.view(stored).reshape(config.num_hidden_layers, 2, *pages)
    partitions = -(-cache.shape[2] // PARTITION_PAGES)

    def activations(vectors: int) -> Activations:
        shape = -(-most_rows // INTEGER_TILE_ROWS), vectors, INTEGER_TILE_ROWS, ACTIVATION.itemsize
        floats = _zeros(tiles, vectors, TILE_ROWS, dtype=computed)
        integers = reserve(math.prod(shape)).reshape(shape)
        return Activations(
            floats if FLOATS in formats else floats[:0],
            integers if formats - {FLOATS} else integers[:0],
        )

    shared = Shared(
        hidden=_zeros(hidden, rows),
        normed=activations(hidden),
        queries=_zeros(heads, head_vectors, rows),
        partition_summaries=_zeros(partitions, _SPLIT_ROWS, heads, head_vectors + 2),
        attended=activations(heads * head_vectors),
        inner=activations(inner),
        cache=cache,
        places=np.ascontiguousarray(np.concatenate(order, axis=-1)),
        identity_tiles=identity.view(computed).reshape(-1, 1, TILE_ROWS, WIDTH),
        integer_identity=integer_identity(),
        largest=_LARGEST_BF16 if in_bf16 else _LARGEST_F16,
        counting=np.arange(max(hidden, inner, heads * head_vectors), dtype=np.int32),
    )
    group_queries = GROUP_ROWS * heads // config.num_key_value_heads
    private = [
        Private(
            sums=_zeros(max(head_vectors, 2), rows),
            head=_zeros(2 * head_vectors).ravel(),
            rounded=_zeros(dtype=stored),
            query_tiles=_zeros(
                -(-group_queries // TILE_ROWS), head_vectors, TILE_ROWS, dtype=computed
            ),
            scores=_zeros(PARTITION_PAGES, TILE_ROWS),
            weight_tile=_zeros(PARTITION_PAGES, TILE_ROWS, dtype=computed),
            summaries=_zeros(group_queries, head_vectors + 2),
            partition_summaries=_zeros(head_vectors + 2, TILE_ROWS),
            rows=np.zeros(group_queries, np.int32),
            heads=np.zeros(group_queries, np.int32),
            tables=np.zeros(group_queries, np.int32),
            products=np.zeros((TILE_ROWS + 1, 5), np.int64),
            reach=_zeros(dtype=np.int32),
        )
        for _ in range(threads)
    ]
    return shared, private


def _zeros(*shape: int, dtype: DTypeLike = np.float32) -> NDArray[Any]:
    """Vectors that begin on a cache line."""
    size_bytes = math.prod(shape) * WIDTH * np.dtype(dtype).itemsize
    return reserve(size_bytes).view(dtype).reshape(*shape, WIDTH)
