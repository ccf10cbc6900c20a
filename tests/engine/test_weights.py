"""Compressed weights, and the choice of arithmetic."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType, dequantize, quantize

from support.engine_driver import (
    CPU_ENGINES,
    LLAMA_CPP,
    answer,
    random_tokens,
    relative_error,
    start,
)
from support.tiny_models import write_tiny_model
from tests.engine.ggufs import write_quantised_model
from warmfront.engine.base import Hardware
from warmfront.engine.compression import compress
from warmfront.engine.loader import find_model, load_engine
from warmfront.errors import InputError
from warmfront.models.conversions import conversions
from warmfront.models.loading import load_model

EIGHT_BIT_TOLERANCE = 0.15


def logits_of(engine):
    return answer(engine, engine.open(), random_tokens(60), steps=0)


@pytest.mark.parametrize("kind", [*CPU_ENGINES, LLAMA_CPP])
def test_fewer_bits_take_less_room_and_get_their_own_fingerprint(kind, tmp_path, monkeypatch):
    monkeypatch.setenv("WARMFRONT_CACHE_DIR", str(tmp_path / "cache"))
    path = write_tiny_model(tmp_path / "model")
    default, full, eight, four = (start(path, kind, weight_bits=n) for n in (None, 16, 8, 4))
    sizes = sorted(each.size_bytes for each in conversions())

    assert default.info.fingerprint == full.info.fingerprint
    assert len({each.info.fingerprint for each in (full, eight, four)}) == len(sizes) == 3
    assert sizes[1] < 0.7 * sizes[2]
    errors = [relative_error(logits_of(each), logits_of(full)) for each in (eight, four)]
    assert 0 < errors[0] < EIGHT_BIT_TOLERANCE
    assert errors[0] < errors[1] < 1.5


@pytest.mark.parametrize("kind", CPU_ENGINES)
def test_rows_that_end_inside_a_group_are_compressed_too(kind, tmp_path):
    path = write_tiny_model(tmp_path, hidden_size=104, intermediate_size=150, head_dim=32)
    full, eight = (logits_of(start(path, kind, weight_bits=bits)) for bits in (16, 8))

    assert 0 < relative_error(eight, full) < EIGHT_BIT_TOLERANCE


@pytest.mark.parametrize("kind", [GGMLQuantizationType.Q4_0, GGMLQuantizationType.Q4_1])
def test_weights_that_a_file_has_at_four_bits_are_not_rounded_again(kind):
    original = np.random.default_rng(0).normal(0, 0.05, (64, 256)).astype(np.float32)
    original[0], original[1] = 0, 0.25
    stored = dequantize(quantize(original, kind), kind).astype(np.float16)

    levels, zeros, scales = compress(stored, 4, 32)

    restored = ((levels - zeros.astype(np.float32)) * scales).reshape(stored.shape)
    assert np.abs(restored - stored).max() < 0.01 * stored.std()


@pytest.mark.extras
@pytest.mark.parametrize(("file_type", "share"), [("Q8_0", 0.6), ("Q4_K_M", 0.5)])
@pytest.mark.parametrize("kind", ["numba-f32", "openvino-f32"])
def test_a_quantised_file_stays_compressed(kind, file_type, share, tmp_path, monkeypatch):
    monkeypatch.setenv("WARMFRONT_CACHE_DIR", str(tmp_path / "cache"))
    path = write_quantised_model(tmp_path, file_type)
    kept, widened = (start(path, kind, weight_bits=bits) for bits in (None, 16))
    small, large = sorted(each.size_bytes for each in conversions())

    assert small < share * large
    assert kept.info.fingerprint != widened.info.fingerprint
    assert relative_error(logits_of(kept), logits_of(widened)) < EIGHT_BIT_TOLERANCE


def test_a_precision_that_cannot_be_had_is_refused(tmp_path, monkeypatch):
    path = str(write_tiny_model(tmp_path / "model"))
    with pytest.raises(InputError, match="--precision needs --engine torch, numba or openvino"):
        find_model(path, "llama-cpp", Hardware(precision="f32"))
    monkeypatch.setattr("warmfront.engine.openvino.engine._has_bf16", lambda core: False)
    monkeypatch.setattr("warmfront.engine.numba.engine.FEATURES", ["+avx2"])
    for kind in ("numba", "openvino"):
        with pytest.raises(InputError, match="this CPU has no bf16"):
            load_engine(load_model(path), kind, 0, 1 << 20, 64, Hardware(precision="bf16"))
