"""The torch engine against plain transformers. With TEST_GPU=1 it runs on the GPU, in bf16."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from support.engine_driver import ON_GPU, cached, prefill, random_tokens, run, start
from tests.engine.architectures import OTHERS, PROMISED, plain_logits, write_architecture
from warmfront.engine.base import BadFeedError, Feed, Repeatability
from warmfront.engine.choice import Choice
from warmfront.errors import InputError

pytestmark = pytest.mark.torch
KIND, TOLERANCE = ("torch", 0.1) if ON_GPU else ("torch-f32", 1e-4)
PREFIX, PROMPT = 530, random_tokens(550)


def error(logits, expected):
    """In a typical row, in bf16, where a router's near tie may fall the other way."""
    errors = np.atleast_2d(logits - expected).std(axis=1) / expected.std()
    return np.median(errors) if ON_GPU else errors.max()


def tail_logits(engine, state):
    (rows,) = run(engine, [Feed(state, PROMPT[state.length :], True, True)])
    engine.close(state)
    return rows[PREFIX - len(PROMPT) :]


@pytest.mark.parametrize("name", [*PROMISED, *OTHERS])
def test_an_architecture_agrees_with_transformers_however_its_state_arrives(tmp_path, name):
    folder = write_architecture(tmp_path, name)
    expected, engine = plain_logits(folder, PROMPT), start(folder, KIND, host_bytes=1 << 24)
    ranges = [(0, 512), (512, PREFIX), *[(PREFIX, PREFIX)] * bool(engine.info.recurrent_pages)]
    engine.memory[:] = 0xFF  # NaN, as a recurrent state's bytes could be.
    state = engine.open()
    prefill(engine, state, PROMPT[:250])
    cold = tail_logits(engine, state)
    snapshot = cached(engine, PROMPT[:PREFIX])
    hit = tail_logits(engine, engine.open(snapshot))

    copies = [engine.host.offload(snapshot, *each) for each in ranges]
    from_host, from_disk, staged = (engine.open() for _ in range(3))
    for copy, (first, last) in zip(copies, ranges, strict=True):
        engine.host.reload(from_host, copy)
        engine.restore(from_disk, copy.read(), last - first)
        engine.host.reload(
            staged, engine.host.stage(engine.export(snapshot, first, last), last - first)
        )
    while engine.host.is_loading(staged):
        pass
    restored = [tail_logits(engine, state) for state in (from_host, from_disk, staged)]

    states = [engine.open(snapshot), engine.open(), engine.open(snapshot), engine.open(snapshot)]
    feeds = [
        Feed(states[0], PROMPT[PREFIX : PREFIX + 1], True, True),
        Feed(states[1], PROMPT[:70], False, True),
        Feed(states[2], random_tokens(9, seed=1), False, False),
        Feed(states[3], PROMPT[PREFIX:], True, True),
    ]
    decoded, short, _, mixed = run(engine, feeds)

    assert engine.info.repeatability is Repeatability.EXACT
    assert error(cold, expected[PREFIX:]) < TOLERANCE
    assert error(short, expected[69]) < 3 * TOLERANCE
    for rows in (hit, *restored, mixed):
        assert_array_equal(rows, cold)
    assert_array_equal(decoded, cold[0])


@pytest.mark.skipif(ON_GPU, reason="the other tests run the kernels themselves")
@pytest.mark.timeout(900)
def test_the_triton_kernels_are_right_in_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-qx", "tests/engine/interpreted.py"]

    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True)

    assert done.returncode == 0, done.stdout.decode()[-3000:]


def compile_as_on_a_gpu(engine):
    """A graph's replay is a plain pass here, into the logits that were captured."""
    with mock.patch.multiple(
        "torch.cuda", graph_pool_handle=mock.Mock(), CUDAGraph=mock.Mock, graph=mock.MagicMock()
    ):
        engine._compile()
    for graph, logits in engine._graphs.values():
        graph.replay = lambda logits=logits: logits.copy_(engine._forward(None))


@pytest.mark.parametrize("name", ["qwen3", "gpt_oss", "qwen3_5_moe_text"])
def test_compiled_layers_take_any_pass_without_compiling_again(tmp_path, name):
    import torch

    folder = write_architecture(
        tmp_path, name, **({"num_hidden_layers": 4} if name == "qwen3" else {})
    )
    engine, counters = start(folder, KIND), torch._dynamo.utils.counters
    if not ON_GPU:
        torch.compiler.reset()
        counters.clear()
        engine._activations = nullcontext
        compile_as_on_a_gpu(engine)
        # The last norm, and each kind of layer.
        assert counters["stats"]["unique_graphs"] == (3 if "qwen3_5" in name else 2)
        assert not counters["graph_break"]

    # The server runs passes on another thread, and PyTorch's settings belong to a thread.
    with torch.compiler.set_stance("fail_on_recompile"), ThreadPoolExecutor(1) as thread:
        snapshot = thread.submit(cached, engine, PROMPT[:PREFIX], [1, 30]).result()
        rows = thread.submit(tail_logits, engine, engine.open(snapshot)).result()

    assert engine.has_graphs
    assert error(rows, plain_logits(folder, PROMPT)[PREFIX:]) < TOLERANCE


def reads_by_the_host(engine):
    """The operations of a pass that no CUDA graph can hold: they wait for a value, or send one."""
    from torch.utils._python_dispatch import TorchDispatchMode

    called = set()

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            called.add(operation.overloadpacket.__name__)
            return operation(*args, **(kwargs or {}))

    with Noting():
        engine.run([Feed(engine.open(), [5], True, True)])
        called.clear()
        engine._forward(None)
    assert "attend" in called
    return called & {"_local_scalar_dense", "nonzero", "masked_select", "lift_fresh", "equal"}


_DYNAMIC = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}


@pytest.mark.skipif(ON_GPU, reason="there the graphs themselves are captured")
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, {}) for name in PROMISED),
        ("llama", {"rope_parameters": _DYNAMIC}),
        (
            "gemma3_text",
            {"rope_parameters": dict.fromkeys(["full_attention", "sliding_attention"], _DYNAMIC)},
        ),
    ],
)
def test_a_pass_never_waits_for_a_value(tmp_path, name, settings):
    engine = start(write_architecture(tmp_path, name, **settings), KIND)

    assert reads_by_the_host(engine) == set()


def test_a_token_that_only_the_tokenizer_has_harms_no_other_request(tmp_path):
    """On a GPU, an index past the end would also end every later pass."""
    engine = start(write_architecture(tmp_path, "llama", vocab_size=270), KIND)
    good, bad = (Feed(engine.open(), tokens, False, True) for tokens in ([5, 6], [5, 270]))

    with pytest.raises(BadFeedError, match="token 270") as raised:
        engine.run([good, bad])
    rows = engine.run([good, bad._replace(tokens=[5, 6])])
    likeliest = int(rows.array()[0].argmax())
    odd = Choice(vocabulary=271, bias={270: 100.0}, banned=[270 + likeliest])
    scored = Choice(vocabulary=271, given=270, top_logprobs=0)

    assert raised.value.state is bad.state
    assert [each.token for each in rows.choose([0, 1], [odd, odd])()] == [likeliest] * 2
    assert len(rows.choose([0], [scored])()) == 1


@pytest.mark.parametrize(
    ("name", "settings", "reason"),
    [
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "layers of the kind conv"),
        (
            "qwen3_next",
            {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
            | {
                "layer_types": ["linear_attention", "full_attention"],
                "head_dim": 32,
                "shared_expert_intermediate_size": 32,
                "linear_key_head_dim": 16,
                "linear_value_head_dim": 16,
            },
            "differ from transformers'",
        ),
        ("mamba", {}, "no attention that can be replaced"),
    ],
)
def test_a_model_that_would_run_wrongly_is_refused(tmp_path, name, settings, reason):
    with pytest.raises(InputError, match=f"{name}.*{reason}.*--engine llama-cpp"):
        start(write_architecture(tmp_path, name, **settings), KIND)


def test_missing_weights_are_not_made_up(tmp_path):
    folder = write_architecture(tmp_path, "llama")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 3}))

    with pytest.raises(InputError, match=r"lacks weights, such as model\.layers\.2"):
        start(folder, KIND)


def test_an_fp8_checkpoint_runs_as_its_widened_weights_do(tmp_path):
    import torch
    from safetensors.torch import load_file, save_file

    plain, small = (write_architecture(tmp_path / name, "qwen3") for name in ("plain", "fp8"))
    weights = load_file(plain / "model.safetensors")
    packed = dict(weights)
    for name in [name for name in weights if name.endswith("proj.weight")]:
        rows, columns = weights[name].shape
        scales = 2.0 ** torch.randint(-9, -6, (rows // 32, columns // 32))
        each = scales.repeat_interleave(32, 0).repeat_interleave(32, 1)
        packed[name] = (weights[name] / each).to(torch.float8_e4m3fn)
        packed[f"{name}_scale_inv"], weights[name] = scales, packed[name].float() * each
    for folder, tensors in ((plain, weights), (small, packed)):
        save_file(tensors, folder / "new.safetensors", {"format": "pt"})
        (folder / "new.safetensors").replace(folder / "model.safetensors")
    method = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [32, 32]}
    config = json.loads((small / "config.json").read_text())
    (small / "config.json").write_text(json.dumps(config | {"quantization_config": method}))

    engine = start(small, KIND)
    rows = tail_logits(engine, engine.open(cached(engine, PROMPT[:PREFIX])))

    assert error(rows, plain_logits(plain, PROMPT)[PREFIX:]) < TOLERANCE


def test_phis_long_frequencies_hold_for_the_whole_context(tmp_path):
    rope = {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "short_factor": [1.0] * 12,
        "long_factor": [3.0] * 12,
    }
    folder = write_architecture(
        tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=256
    )
    engine = start(folder, KIND)

    rows = tail_logits(engine, engine.open(cached(engine, PROMPT[:PREFIX], [100])))

    assert error(rows, plain_logits(folder, PROMPT)[PREFIX:]) < TOLERANCE


def test_the_self_check_passes_without_a_network():
    script = """
import sys
NETWORK = "socket.connect", "socket.getaddrinfo"
sys.addaudithook(lambda event, _: event in NETWORK and print(event))
from warmfront.cli import main
sys.exit(main(["check-gpu", *sys.argv[1:]]))
"""
    lines = subprocess.check_output(
        [sys.executable, "-c", script, *["--cpu"] * (not ON_GPU)], text=True
    )

    assert [line.split()[:2] for line in lines.splitlines()] == [[name, "ok"] for name in PROMISED]
