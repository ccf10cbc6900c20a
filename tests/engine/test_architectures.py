"""Each engine's logits against the reference transformer, and what each refuses."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType, quantize
from safetensors.numpy import load_file, save_file

from support.engine_driver import (
    CPU_ENGINES,
    LLAMA_CPP,
    answer,
    random_tokens,
    relative_error,
    start,
)
from support.reference_transformer import reference_logits
from support.tiny_models import write_tiny_model
from tests.engine.ggufs import (
    folder_to_gguf,
    write_quantised_model,
    write_sliding_window_model,
)
from warmfront.engine.base import Feed
from warmfront.errors import InputError
from warmfront.models.gguf_file import GgufTensor

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
MODELS = {
    "llama": {"shards": 3},
    "llama 3": {"rope_scaling": LLAMA3_ROPE, "tie_word_embeddings": True, "head_dim": 96},
    "odd sizes": {"hidden_size": 104, "intermediate_size": 4150, "vocab_size": 301, "head_dim": 32},
    "a key for each head": {"num_key_value_heads": 4, "head_dim": 128},
    "one key for all": {"num_attention_heads": 7, "num_key_value_heads": 1, "head_dim": 32},
    "llama with biases": {"attention_bias": True, "mlp_bias": True, "dtype": np.float32},
    "qwen2": {"architecture": "qwen2", "use_sliding_window": False, "sliding_window": 16},
    "qwen3": {
        "architecture": "qwen3",
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
        "dtype": np.float16,
    },
}
# In standard deviations of the logits.
TOLERANCES = {
    "numba": 0.1,
    "numba-f32": 0.01,
    "openvino": 0.1,
    "openvino-f32": 0.01,
    "llama-cpp": 0.1,
}


def error_against_reference(engine, folder):
    prompt = random_tokens(150)
    logits = answer(engine, engine.open(), prompt, [70])
    generated = logits[:-1].argmax(axis=1).tolist()
    return relative_error(logits, reference_logits(folder, prompt + generated)[-len(logits) :])


@pytest.mark.parametrize("kind", [*CPU_ENGINES, LLAMA_CPP])
@pytest.mark.parametrize("name", MODELS)
def test_logits_agree_with_the_reference(tmp_path, name, kind):
    folder = write_tiny_model(tmp_path, **MODELS[name])

    assert error_against_reference(start(folder, kind), folder) < TOLERANCES[kind]


@pytest.mark.parametrize("kind", ["openvino", "openvino-f32", LLAMA_CPP])
@pytest.mark.parametrize("as_gguf", [False, True])
def test_the_other_engines_run_heads_of_any_size(tmp_path, kind, as_gguf):
    folder = write_tiny_model(tmp_path / "model", **MODELS["llama 3"] | {"head_dim": 48})
    path = folder_to_gguf(folder, tmp_path / "model.gguf") if as_gguf else folder

    assert error_against_reference(start(path, kind), folder) < TOLERANCES[kind]


@pytest.mark.parametrize("kind", ["numba", "openvino", LLAMA_CPP])
@pytest.mark.parametrize("name", ["llama 3", "llama with biases", "qwen3"])
def test_a_gguf_file_agrees_with_the_reference(tmp_path, name, kind):
    folder = write_tiny_model(tmp_path / "model", **MODELS[name])
    engine = start(folder_to_gguf(folder, tmp_path / "model.gguf"), kind)

    assert error_against_reference(engine, folder) < TOLERANCES[kind]


def test_the_comparison_notices_a_missing_feature(tmp_path):
    stretched = write_tiny_model(tmp_path / "stretched", rope_scaling=LLAMA3_ROPE)
    plain = write_tiny_model(tmp_path / "plain")

    assert error_against_reference(start(plain, "openvino"), stretched) > 0.5


@pytest.mark.extras
@pytest.mark.parametrize("file_type", ["Q8_0", "Q4_0", "Q4_K_M"])
@pytest.mark.parametrize("kind", ["numba", "openvino"])
def test_the_engines_read_a_quantised_file_alike(tmp_path, file_type, kind):
    path, prompt = write_quantised_model(tmp_path, file_type), random_tokens(100)
    engines = [start(path, each) for each in (kind, "llama-cpp")]

    ours, theirs = (answer(engine, engine.open(), prompt, steps=0) for engine in engines)

    assert relative_error(ours, theirs) < 0.2  # llama.cpp also rounds the activations to 8 bits.


def test_quantised_weights_are_widened(tmp_path):
    weights = np.random.default_rng(0).normal(size=(6, 64)).astype(np.float32)
    path = tmp_path / "weights"
    path.write_bytes(bytes(32) + quantize(weights, GGMLQuantizationType.Q8_0).tobytes())

    read = GgufTensor(path, 32, (6, 64), GGMLQuantizationType.Q8_0).read()

    np.testing.assert_allclose(read, weights, atol=0.02)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"model_type": "gemma3"}, "the gemma3 architecture"),
        ({"model_type": None}, "an unnamed architecture"),
        ({"use_sliding_window": True}, "sliding-window attention"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "sliding-window attention"),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, "yarn rope scaling"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "dynamic rope scaling"),
        ({"partial_rotary_factor": 0.5}, "partial rotary embeddings"),
        ({"hidden_act": "gelu"}, "the gelu activation"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantised safetensors"),
        ({"dtype": np.int8}, "I8 weights"),
    ],
)
def test_a_folder_that_would_run_wrongly_is_refused_by_name(tmp_path, settings, named):
    with pytest.raises(InputError, match=f"{named}.*--engine llama-cpp"):
        start(write_tiny_model(tmp_path, **settings), "openvino")


@pytest.mark.parametrize(
    ("metadata", "named"),
    [
        ({"llama.expert_count": 8}, "a mixture of experts"),
        ({"llama.rope.scaling.type": "yarn"}, "yarn rope scaling"),
        ({"llama.rope.scale_linear": 4.0}, "linear rope scaling"),
        ({"llama.rope.dimension_count": 16}, "partial rotary embeddings"),
        ({"llama.attention.sliding_window": 64}, "sliding-window attention"),
        ({"llama.block_count": 1}, "the tensor blk.1"),
    ],
)
def test_a_gguf_file_that_would_run_wrongly_is_refused_by_name(tmp_path, metadata, named):
    path = folder_to_gguf(write_tiny_model(tmp_path / "model"), tmp_path / "m.gguf", metadata)

    with pytest.raises(InputError, match=named):
        start(path, "openvino")


def test_a_refusal_gives_the_command_that_works(tmp_path):
    path = write_sliding_window_model(tmp_path / "my model.gguf")

    with pytest.raises(InputError, match="the gemma3 architecture") as refusal:
        start(path, "openvino")

    assert str(refusal.value).endswith(f"warmfront serve '{path}' --engine llama-cpp")


def test_a_failure_inside_openvino_gives_the_command_to_try(tmp_path, monkeypatch):
    def fail(*_):
        raise RuntimeError("Exception from core.cpp:1:\nno kernel for this CPU\n")

    monkeypatch.setattr("warmfront.engine.openvino.runtime.ov.Core.compile_model", fail)

    with pytest.raises(
        InputError, match=rf"\(no kernel for this CPU\).* {tmp_path} --engine llama"
    ):
        start(write_tiny_model(tmp_path), "openvino")


@pytest.mark.parametrize("name", ["model.layers.1.mlp.up_proj.weight", "lm_head.weight"])
def test_a_missing_tensor_is_named(tmp_path, name):
    path = write_tiny_model(tmp_path) / "model.safetensors"
    save_file({key: value for key, value in load_file(path).items() if key != name}, path)

    with pytest.raises(InputError, match=r"blk\.1\.ffn_up\.weight.*absent|no lm_head"):
        start(tmp_path, "openvino")


@pytest.mark.parametrize("kind", ["openvino", LLAMA_CPP])
@pytest.mark.parametrize("kept", [0.01, 0.9])
def test_a_truncated_download_is_reported(tmp_path, kind, kept):
    folder = write_tiny_model(tmp_path / "model")
    gguf = folder_to_gguf(folder, tmp_path / "model.gguf")
    for model, path in [(folder, folder / "model.safetensors"), (gguf, gguf)]:
        path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])

        with pytest.raises(InputError, match=path.name):
            start(model, kind)


@pytest.mark.extras
def test_a_sliding_window_model_agrees_with_the_bare_library(tmp_path):
    from llama_cpp import Llama

    path, prompt = write_sliding_window_model(tmp_path / "model.gguf"), random_tokens(300)
    bare = Llama(str(path), n_ctx=512, logits_all=True, verbose=False, n_threads_batch=1)
    bare.eval(prompt)
    engine = start(path, "llama-cpp")
    writer = engine.open()
    for first in range(0, 280, 40):
        engine.run([Feed(writer, prompt[first : first + 40], False, False)])

    # The writer keeps its slot, so the hit is rebuilt from pages.
    hit = answer(engine, engine.open(engine.snapshot(writer, 280)), prompt, steps=0)

    assert relative_error(hit[0], bare.scores[299]) < TOLERANCES["llama-cpp"]
