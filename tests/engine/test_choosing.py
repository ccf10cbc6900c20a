"""Which engine runs a model, with which options, and the conversions that it leaves."""

import json
import re
import sys
from functools import partial
from types import SimpleNamespace

import pytest

from support.tiny_models import write_tiny_hybrid, write_tiny_model
from tests.engine.ggufs import write_sliding_window_model
from warmfront.cli import main
from warmfront.engine import cores, extras, loader
from warmfront.engine.base import Hardware
from warmfront.engine.hardware import memory_budgets
from warmfront.errors import InputError
from warmfront.models.gguf_export import as_gguf
from warmfront.models.loading import load_model

ALL = ("numba", "openvino", "llama_cpp")
AVX2 = {"avx2", "fma", "f16c"}
INSTALL = r"-m pip install .*\[llama-cpp\]'$"
TORCH = (*ALL, "torch", "transformers")
MODELS = {
    "plain": write_tiny_model,
    "odd heads": partial(write_tiny_model, head_dim=48),
    "hybrid": write_tiny_hybrid,
    "mistral": partial(write_tiny_model, architecture="mistral"),
    "awq": partial(write_tiny_model, quantization_config={"quant_method": "awq"}),
    "gemma": write_sliding_window_model,
}


@pytest.fixture
def choose(tmp_path, monkeypatch):
    def choose(
        model, installed=ALL, machine="x86_64", flags=AVX2, wanted=None, gpu=False, **hardware
    ):
        runtime = SimpleNamespace(gpu_obstacle=lambda: gpu if isinstance(gpu, str) else None)
        monkeypatch.setitem(sys.modules, "warmfront.engine.torch.runtime", runtime)
        monkeypatch.setattr(loader, "sees_nvidia_gpu", lambda: bool(gpu))
        monkeypatch.setattr(loader, "cpu_flags", lambda: flags)
        monkeypatch.setattr(loader, "find_spec", installed.__contains__)
        monkeypatch.setattr("platform.machine", lambda: machine)
        path = MODELS[model](tmp_path / model)
        return loader.find_model(str(path), wanted, Hardware(**hardware))[1]

    return choose


@pytest.mark.parametrize(
    ("model", "situation", "engine"),
    [
        ("plain", {}, "numba"),
        ("plain", {"precision": "f32"}, "numba"),
        ("plain", {"wanted": "openvino"}, "openvino"),
        ("plain", {"flags": {"avx"}}, "openvino"),
        ("plain", {"flags": AVX2 | {"amx_bf16"}}, "openvino"),
        ("plain", {"flags": AVX2 | {"amx_bf16"}, "precision": "f32"}, "numba"),
        ("plain", {"flags": AVX2 | {"amx_bf16"}, "wanted": "numba"}, "numba"),
        ("plain", {"machine": "AMD64", "installed": ["openvino"], "gpu_layers": 0}, "openvino"),
        ("odd heads", {}, "openvino"),
        ("hybrid", {"precision": "f32"}, "openvino"),
        ("plain", {"machine": "arm64"}, "llama-cpp"),
        ("plain", {"installed": ["llama_cpp"]}, "llama-cpp"),
        ("plain", {"gpu_layers": 9}, "llama-cpp"),
        ("gemma", {}, "llama-cpp"),
        ("plain", {"installed": TORCH}, "numba"),
        ("plain", {"installed": TORCH, "gpu": True}, "torch"),
        ("hybrid", {"installed": TORCH, "gpu": True}, "torch"),
        ("plain", {"installed": TORCH, "gpu": "It has no bf16."}, "numba"),
        ("plain", {"installed": TORCH, "gpu": True, "gpu_layers": 0}, "numba"),
        ("plain", {"installed": TORCH, "gpu": True, "gpu_layers": 9}, "llama-cpp"),
        ("plain", {"installed": TORCH, "gpu": True, "weight_bits": 4}, "numba"),
        ("gemma", {"installed": TORCH, "gpu": True}, "llama-cpp"),
        ("mistral", {"installed": TORCH}, "torch"),
        ("hybrid", {}, "llama-cpp"),
        ("hybrid", {"installed": ["openvino"]}, "openvino"),
        ("hybrid", {"wanted": "openvino"}, "openvino"),
    ],
)
def test_the_engine_suits_the_model_and_the_machine(choose, model, situation, engine):
    assert choose(model, **situation) == engine


@pytest.mark.parametrize(
    ("model", "situation", "message"),
    [
        ("plain", {"machine": "aarch64", "installed": ["openvino"]}, f"aarch64.*{INSTALL}"),
        ("gemma", {"installed": ["openvino"]}, f"the gemma3 architecture.*{INSTALL}"),
        ("plain", {"installed": ["openvino"], "wanted": "llama-cpp"}, INSTALL),
        ("plain", {"machine": "arm64", "wanted": "openvino"}, "arm64.*--engine llama-cpp"),
        ("plain", {"gpu_layers": 9, "wanted": "openvino"}, "--gpu-layers needs"),
        ("plain", {"gpu_layers": 9, "wanted": "numba"}, "--gpu-layers needs"),
        ("mistral", {}, r"the mistral architecture.*pip install .*\[torch\]'$"),
        ("gemma", {"wanted": "torch"}, "no GGUF files. Use --engine llama-cpp"),
        ("awq", {"installed": TORCH}, "needs a GGUF file.*does not read awq weights"),
        ("hybrid", {"wanted": "numba"}, "recurrent layers.*--engine openvino"),
        ("odd heads", {"wanted": "numba"}, "size 48.*--engine openvino"),
        ("gemma", {"wanted": "numba"}, "gemma3.*--engine llama-cpp"),
    ],
)
def test_without_an_engine_the_message_says_what_to_do(choose, model, situation, message):
    with pytest.raises(InputError, match=message):
        choose(model, **situation)


def test_an_idle_nvidia_gpu_gets_the_command_that_puts_it_to_use(choose, caplog):
    assert choose("plain", gpu=True) == "numba"
    assert re.search(r"NVIDIA GPU, run: .*pip install .*\[torch\]", caplog.text)


@pytest.mark.parametrize(
    ("marker", "has_pip", "start"),
    [
        ("uv-receipt.toml", False, "uv tool install --force "),
        ("pipx_metadata.json", False, "pipx runpip warmfront install "),
        ("pyvenv.cfg", False, "uv pip install --python "),
        ("pyvenv.cfg", True, f"{sys.executable} -m pip install "),
    ],
)
def test_the_advice_names_an_installer_that_is_there(tmp_path, monkeypatch, marker, has_pip, start):
    (tmp_path / marker).touch()
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    monkeypatch.setattr(extras, "find_spec", {"ray": True, "pip": has_pip}.get)

    command = extras.install_command("torch")

    assert command.startswith(start)
    assert command.endswith("[ray,torch]'" if "tool" in start else "[torch]'")


@pytest.mark.parametrize(
    ("given", "budgets"),
    [((None, None), (50, 50)), ((80, None), (80, 20)), ((None, 30), (70, 30)), ((5, 6), (5, 6))],
)
def test_budgets_that_are_not_given_share_what_the_gpu_has_free(given, budgets):
    assert memory_budgets(*given, 100) == budgets


def test_checking_a_gpu_that_is_not_there_says_so(monkeypatch, capsys):
    monkeypatch.setattr("warmfront.cli.check_gpu.sees_nvidia_gpu", lambda: False)
    assert main(["check-gpu"]) == 2
    assert "No NVIDIA GPU is visible" in capsys.readouterr().err


def test_threads_reach_openvino_and_too_many_are_refused(tmp_path, capsys):
    model = load_model(str(write_tiny_model(tmp_path)))
    engine = loader.load_engine(model, "openvino", 0, 1 << 20, 64, Hardware(threads=1))

    assert engine._request.get_compiled_model().get_property("INFERENCE_NUM_THREADS") == 1
    assert main(["serve", "--threads", "100000"]) == 2
    assert "--threads: this machine has" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("platform", "sysctl", "count"),
    [
        ("darwin", {"hw.perflevel0.physicalcpu": b"8\n", "hw.physicalcpu": b"12\n"}, 8),
        ("darwin", {"hw.physicalcpu": b"6\n"}, 6),
        ("win32", {}, 14),
    ],
)
def test_cores_are_counted_off_linux(monkeypatch, platform, sysctl, count):
    def run(command, **_):
        return SimpleNamespace(stdout=sysctl.get(command[-1], b""))

    monkeypatch.setattr("psutil.cpu_count", lambda logical: 20 if logical else 14)
    monkeypatch.delattr("os.sched_getaffinity", raising=False)
    monkeypatch.setattr("subprocess.run", run)
    monkeypatch.setattr(sys, "platform", platform)

    assert cores.usable_cores() == count


def test_models_lists_conversions_and_removes_only_the_one_named(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("WARMFRONT_CACHE_DIR", str(tmp_path / "cache"))
    folders = [write_tiny_model(tmp_path / name, seed=at) for at, name in enumerate(["[b]a", "b"])]
    first, second = (as_gguf(load_model(str(folder))) for folder in folders)

    def models(*words):
        return main(["models", *words]), capsys.readouterr().out

    listed = json.loads(models("--json")[1])["models"]
    assert [(each["model"], each["engine"]) for each in listed] == [
        (name, "llama-cpp") for name in ("[b]a", "b")
    ]
    assert listed[1]["size_bytes"] == second.stat().st_size + len("b")
    assert "[b]a" in models()[1]
    assert [models("--remove", name)[0] for name in ("", "..", "b")] == [2, 2, 0]
    assert (first.exists(), second.parent.exists()) == (True, False)
    assert models("--remove", listed[0]["id"])[0] == 0
    assert json.loads(models("--json")[1]) == {"models": []}
    assert all((folder / "model.safetensors").exists() for folder in folders)
