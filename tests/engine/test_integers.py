"""The Numba engine's integer product, and the block formats that it reads."""

import numba
import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, dequantize
from numpy.testing import assert_allclose, assert_array_equal

from warmfront.engine.numba import integer_product, rounding
from warmfront.engine.numba.integer_blocks import (
    ACTIVATION,
    INTEGER_TILE_ROWS,
    integer_identity,
    pack,
)
from warmfront.engine.numba.integer_product import multiply_integers
from warmfront.engine.numba.vectors import load
from warmfront.models.quantised import FORMATS, from_gguf

quantise = integer_product.quantise
# Where each of a format's blocks has its f16 factors.
HALVES = {"Q4_1": [0, 2], "Q4_K": [0, 2], "Q5_K": [0, 2], "Q6_K": [208]}


@numba.njit
def multiply(sums, tile, rows, address, form, start, stop):
    multiply_integers(sums, tile, rows, address, form, range(start, stop))


@numba.njit
def fill(tile, rows):
    for row in range(len(rows)):
        for block in range(len(tile)):
            quantise(tile[block, row], load(rows[row, 32 * block :]))


def product(weights, tile, rows, start=0):
    sums, panel = np.zeros((rows, 32), np.float32), pack(weights)[0]
    form = list(FORMATS).index(weights.format)
    multiply(sums, tile, rows, panel.ctypes.data, form, start, start + len(tile))
    return sums


def unpacked(weights):
    blocks = range(weights.levels.shape[1] // 32)
    return np.concatenate([product(weights, integer_identity(), 32, at) for at in blocks]).T


def tile_of(rows):
    tile = np.zeros((rows.shape[1] // 32, INTEGER_TILE_ROWS, ACTIVATION.itemsize), np.uint8)
    fill(tile, rows.astype(np.float32))
    return tile


def stored_rows(name, byte=None):
    """32 rows of 512 weights as a file has them, and their values. All bytes are valid levels."""
    random, kind = np.random.default_rng(0), GGMLQuantizationType[name]
    values, size = GGML_QUANT_SIZES[kind]
    blocks = random.integers(0, 256, (32 * 512 // values, size), np.uint8)
    if byte is not None:
        blocks.fill(byte)
    for at in HALVES.get(name, [0]):
        blocks[:, at : at + 2] = random.normal(0, 0.01, (len(blocks), 1)).astype("f2").view("u1")
    rows = blocks.reshape(32, -1)
    return from_gguf(name, rows), dequantize(rows, kind)


@pytest.mark.parametrize("name", FORMATS)
def test_a_block_format_keeps_the_files_own_values(name):
    weights, expected = stored_rows(name)

    assert_array_equal(unpacked(weights), expected)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("byte", [None, 0x80, 0xFF])
def test_a_block_format_multiplies_without_overflow_and_alike_in_any_tile(name, byte):
    weights, values = stored_rows(name, byte)
    rows = np.random.default_rng(1).normal(0, 1, (47, 512))
    rows[0], rows[1], rows[2] = 1, -1, 0
    records = tile_of(rows).view(ACTIVATION)[:, :47, 0]
    rounded = (records["levels"] * records["scale"][..., None]).swapaxes(0, 1).reshape(rows.shape)

    sums = product(weights, tile_of(rows), len(rows))

    assert np.abs(rounded - rows).max() <= np.abs(rows).max() / 250
    assert_allclose(sums, rounded.astype(float) @ values.T, atol=1e-5 * np.abs(values).sum(1).max())
    for row in (0, 5, 46):
        assert_array_equal(product(weights, tile_of(rows[row : row + 1]), 1)[0], sums[row])


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_an_activation_that_is_not_finite_shows_in_its_own_row_only(value):
    rows = np.ones((2, 512))
    rows[0, 77] = value

    sums = product(stored_rows("Q4_K")[0], tile_of(rows), 2)

    assert not np.isfinite(sums[0]).any()
    assert np.isfinite(sums[1]).all()


@pytest.mark.parametrize(
    ("name", "error"), [("Q4_K", 0.075), ("Q5_K", 0.038), ("Q6_K", 0.02), ("Q8_0", 0.006)]
)
def test_rounding_loses_little_even_in_a_short_superblock(name, error):
    rows = np.random.default_rng(0).normal(0, 0.02, (32, 576))
    rows[0], rows[1] = 0, 0.03

    restored = unpacked(rounding.quantise(rows, name))

    assert_allclose(restored[:2], rows[:2], rtol=0.01)
    assert (restored - rows)[2:].std() < error * 0.02
