"""Finding and reading models: folders, GGUF files, the hub, and the cache folder."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from gguf import TokenType

from support.tiny_models import CHATML, write_tiny_model
from tests.engine.ggufs import folder_to_gguf, tokenizer_metadata, write_sliding_window_model
from warmfront.errors import InputError
from warmfront.models.gguf_tokenizer import tokenizer_json
from warmfront.models.loading import load_model
from warmfront.models.tokenizer import load_tokenizer
from warmfront.models.user_cache import build_once

TEXT = "<|im_start|>user\n  It's 12345, naïve 世界 🙂!\n\n\tdef f():  \r\n<|im_end|> THEY'LL  "


def compiled(text):
    return load_tokenizer(text)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_folder_and_its_gguf_describe_the_same_model(tmp_path):
    folder = write_tiny_model(tmp_path / "tiny", "qwen2")
    (folder / "generation_config.json").write_text('{"eos_token_id": [2, 0]}')
    models = [
        load_model(str(path)) for path in (folder, folder_to_gguf(folder, tmp_path / "tiny.gguf"))
    ]

    for model in models:
        assert (model.name, model.architecture, model.context_tokens) == ("tiny", "qwen2", 8192)
        assert (model.chat_template, model.stop_token_ids) == (CHATML, {0, 2})
        assert model.template_tokens["eos_token"] == "<|im_end|>"
    assert len({tuple(compiled(model.tokenizer_json).encode(TEXT).ids) for model in models}) == 1


def test_stated_sampling_defaults_are_read_and_leave_the_fingerprint_alone(tmp_path):
    folder = write_tiny_model(tmp_path / "tiny")
    silent = load_model(str(folder))
    stated = {"temperature": 0.5, "top_k": 20, "top_p": None, "min_p": "low", "max_length": 9}
    (folder / "generation_config.json").write_text(json.dumps(stated))
    metadata = {"general.sampling.temp": 0.5, "general.sampling.top_k": 20}
    gguf = folder_to_gguf(folder, tmp_path / "tiny.gguf", metadata)

    assert silent.sampling == {}
    assert load_model(str(folder)).fingerprint == silent.fingerprint
    for path in (folder, gguf):
        assert load_model(str(path)).sampling == {"temperature": 0.5, "top_k": 20}


def test_a_real_tokenizer_rebuilt_from_gguf_gives_the_same_ids():
    original = load_model("HuggingFaceTB/SmolLM2-135M-Instruct").tokenizer_json
    rebuilt = compiled(tokenizer_json(tokenizer_metadata(json.loads(original), pre="smollm")))

    ids = rebuilt.encode(TEXT).ids

    assert ids == compiled(original).encode(TEXT).ids
    assert rebuilt.decode(ids, skip_special_tokens=False) == TEXT


def test_sentence_piece_merges_follow_the_scores_and_fall_back_to_bytes():
    scores = {f"<0x{byte:02X}>": 0 for byte in range(256)}
    scores |= {"▁": -9, "a": -9, "b": -9, "c": -9, "ab": -2, "bc": -1, "▁a": -3}
    fields = {
        "model": "llama",
        "tokens": [*scores],
        "scores": [*scores.values()],
        "token_type": [TokenType.BYTE] * 256 + [TokenType.NORMAL] * 7,
    }
    tokenizer = compiled(tokenizer_json({f"tokenizer.ggml.{k}": v for k, v in fields.items()}))

    ids = tokenizer.encode("abc ab!").ids

    assert [*map(tokenizer.id_to_token, ids)] == ["▁a", "bc", "▁", "ab", "<0x21>"]
    assert tokenizer.decode(ids) == "abc ab!"


def test_settings_are_read_in_each_form_that_transformers_has_saved(tmp_path):
    folder = write_tiny_model(tmp_path)
    named = [{"name": "tool_use", "template": "other"}, {"name": "default", "template": "listed"}]
    edit_json(folder / "tokenizer_config.json", chat_template=named, bos_token={"content": "<s>"})
    config = folder / "config.json"
    config.write_text(config.read_text().replace(",", ",\r\n"), encoding="utf-8-sig")

    listed = load_model(str(folder))
    (folder / "chat_template.jinja").write_bytes(b"own\r\nfile")

    assert (listed.chat_template, listed.template_tokens["bos_token"]) == ("listed", "<s>")
    assert load_model(str(folder)).chat_template == "own\nfile"


def test_the_fingerprint_follows_the_contents_and_not_the_dates(tmp_path, capsys):
    folder = write_tiny_model(tmp_path / "model")
    weights = folder / "model.safetensors"
    first, before = load_model(str(folder)).fingerprint, weights.stat()
    assert load_model(str(write_tiny_model(tmp_path / "copy"))).fingerprint == first
    capsys.readouterr()
    assert load_model(str(folder)).fingerprint == first
    assert "Reading" not in capsys.readouterr().err

    other = write_tiny_model(tmp_path / "other", seed=1) / "model.safetensors"
    weights.write_bytes(other.read_bytes())
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    swapped = load_model(str(folder)).fingerprint
    edit_json(folder / "config.json", rope_theta=500.0)
    configured = load_model(str(folder)).fingerprint
    edit_json(folder / "tokenizer_config.json", chat_template="other")

    assert len({first, swapped, configured, load_model(str(folder)).fingerprint}) == 4


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", "{", "not valid JSON"),
        ("config.json", "[]", "should hold a JSON object"),
        ("config.json", '{"model_type": "llama"}', "hidden_size"),
        ("config.json", '{"model_type": "llama", "rope_scaling": 3}', "cannot be used"),
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("tokenizer.json", "{}", "tokenizer in .* cannot be used"),
        ("tokenizer_config.json", "{}", "no chat template"),
        ("model.safetensors", None, "must be safetensors or GGUF"),
        ("model.safetensors.index.json", "{}", "no usable weight_map"),
    ],
)
def test_a_broken_folder_gets_a_message(tmp_path, name, contents, message):
    path = write_tiny_model(tmp_path) / name
    path.unlink() if contents is None else path.write_text(contents)

    with pytest.raises(InputError, match=message):
        load_model(str(tmp_path))


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"tokenizer.ggml.model": "t5"}, "tokenizer, 't5'"),
        ({"tokenizer.ggml.eos_token_id": 9999}, "not a whole chat model"),
    ],
)
def test_an_unusable_gguf_gets_a_message(tmp_path, metadata, message):
    path = folder_to_gguf(write_tiny_model(tmp_path / "model"), tmp_path / "m.gguf", metadata)

    with pytest.raises(InputError, match=message):
        load_model(str(path))


def test_a_wrong_path_gets_a_message(tmp_path):
    (tmp_path / "page.gguf").write_text("<html>")
    (tmp_path / "huge.gguf").write_bytes(b"GGUF\3\0\0\0" + b"\xff" * 64)
    messages = {
        "": "no file or folder",
        "./absent/model": "no file or folder",
        "absent/model.gguf": "no file or folder",
        tmp_path: "Name one of the GGUF files .* huge.gguf, page.gguf",
        tmp_path / "page.gguf": "not a GGUF file",
        tmp_path / "huge.gguf": "damaged",
    }
    for name, message in messages.items():
        with pytest.raises(InputError, match=message):
            load_model(str(name))


def test_concurrent_starts_build_once_and_a_failed_build_leaves_nothing(cache_folder):
    builds = []

    def fail(folder):
        (folder / "half").write_text("")
        raise OSError("No space left on device")

    with pytest.raises(InputError, match=r"No space left.*WARMFRONT_CACHE_DIR"):
        build_once("shared", fail)
    with ThreadPoolExecutor(4) as threads:
        folders = set(threads.map(lambda _: build_once("shared", builds.append), range(4)))

    assert (len(builds), folders) == (1, {cache_folder / "shared"})
    assert not any((cache_folder / "shared").iterdir())


class Hub(BaseHTTPRequestHandler):
    """Serves the folders under `server.root` as the repositories of the owner `acme`."""

    def do_GET(self):
        self.server.requests.append((self.path, self.headers["User-Agent"]))
        name, *route = self.path.partition("?")[0].partition("acme/")[2].split("/")
        folder, commit = self.server.root / name, "a" * 40
        headers = {"X-Repo-Commit": commit}
        if not folder.is_dir():
            return self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        if route[:1] == ["resolve"]:
            if not (folder / route[-1]).exists():
                return self.reply(404, b"", headers | {"X-Error-Code": "EntryNotFound"})
            body = (folder / route[-1]).read_bytes()
            return self.reply(200, body, headers | {"ETag": hashlib.sha1(body).hexdigest()})
        files = [
            {"type": "file", "path": path.name, "size": path.stat().st_size}
            | {"oid": hashlib.sha1(path.read_bytes()).hexdigest()}
            for path in folder.iterdir()
        ]
        listing = files if route[:1] == ["tree"] else {"id": f"acme/{name}", "sha": commit}
        return self.reply(200, json.dumps(listing).encode(), headers)

    do_HEAD = do_GET  # noqa: N815

    def reply(self, status, body, headers):
        self.send_response(status)
        for header in (headers | {"Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


LOAD_EACH = """
import sys
from warmfront.engine.loader import Hardware, find_model
from warmfront.errors import InputError
for name in sys.argv[1:]:
    try:
        print(find_model(name, "openvino", Hardware())[0].architecture)
    except InputError as error:
        print(error)
"""


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, server.requests = tmp_path / "hub", []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        environment = {key: value for key, value in os.environ.items() if key[:3] != "HF_"}
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
        environment |= {"HF_HOME": str(tmp_path / "home")}

        def load(*names, script=LOAD_EACH):
            command = [sys.executable, "-c", script, *(f"acme/{name}" for name in names)]
            return subprocess.check_output(command, env=environment, text=True).splitlines()

        server.load = load
        yield server
        server.shutdown()


def test_the_hub_is_asked_once_and_only_for_what_can_be_served(hub):
    root = hub.root
    folder_to_gguf(write_tiny_model(root / "good", "qwen3", shards=2), root / "good" / "q.gguf")
    (root / "good" / "s-00001-of-00002.gguf").write_bytes((root / "good" / "q.gguf").read_bytes())
    (root / "good" / "s-00002-of-00002.gguf").write_bytes(b"GGUF\3" + bytes(27))
    write_tiny_model(root / "odd", model_type="gemma3")

    good = ["good", "good/q.gguf", "good/s-00001-of-00002.gguf"]
    first = hub.load(*good, "odd", "absent", "good/absent.gguf")
    asked = [*hub.requests]
    second = hub.load(*good)

    assert first[:3] == second == ["qwen3"] * 3
    assert hub.requests == asked
    assert "gemma3 architecture" in first[3]
    assert "has no such model" in first[4]
    assert "lacks absent.gguf" in first[5]
    assert not [path for path, _ in asked if "odd" in path and "safetensors" in path]
    assert {agent.count(";") for _, agent in asked} == {2}  # Only the client's own versions.


def test_a_quantisation_names_its_file_and_is_found_again_without_the_hub(tmp_path, hub):
    source = folder_to_gguf(write_tiny_model(tmp_path / "m"), tmp_path / "m.gguf")
    (folder := hub.root / "m-GGUF").mkdir(parents=True)
    names = [
        "m-Q4_K_M",
        "m-UD-Q4_K_M",
        "m-IQ4_K_M",
        "m.BF16",
        "mmproj-F16",
        "m-Q8_0-00001-of-00002",
    ]
    for name in names:
        (folder / f"{name}.gguf").write_bytes(source.read_bytes())
    (folder / "m-Q8_0-00002-of-00002.gguf").write_bytes(b"GGUF\3" + bytes(27))
    good = [f"m-GGUF:{name}" for name in ("q4_k_m", "UD-Q4_K_M", "BF16", "Q8_0")]

    *found, absent = hub.load(*good, "m-GGUF:F16", script=LOAD_EACH.replace("architecture", "name"))
    asked = len(hub.requests)

    assert found == [names[0], names[1], names[3], names[5]]
    assert absent.endswith("has no F16 file. Choose one of: BF16, IQ4_K_M, Q4_K_M, Q8_0.")
    assert (hub.load(*good), len(hub.requests)) == (["llama"] * 4, asked)


FIND_WITHOUT_ENGINES = """
import sys
sys.modules["llama_cpp"] = sys.modules["torch"] = None
from warmfront.engine import loader
for name in sys.argv[1:]:
    try:
        loader.find_model(name, None, loader.Hardware())
    except loader.InputError as error:
        print(error)
    sys.modules["openvino"] = None
"""


def test_no_weights_are_downloaded_that_no_installed_engine_can_run(tmp_path, hub):
    write_sliding_window_model(write_tiny_model(hub.root / "m") / "gemma-F32.gguf")

    gemma, plain = hub.load("m:F32", "m", script=FIND_WITHOUT_ENGINES)

    assert "gemma3 architecture" in gemma
    assert "OpenVINO is not installed" in plain
    assert all(each.endswith("[llama-cpp]'") for each in (gemma, plain))
    fetched = {path.suffix for path in (tmp_path / "home").glob("hub/*/snapshots/*/*")}
    assert fetched == {".json"}


@pytest.mark.parametrize("kind", ["numba", "openvino"])
def test_starting_opens_no_socket_and_costs_no_memory_for_unused_pages(tmp_path, kind):
    script = """
import sys, psutil
sys.addaudithook(lambda event, _: event.startswith("socket.") and print(event))
from warmfront.engine.loader import load_engine
from warmfront.models.loading import load_model
engine = load_engine(load_model(sys.argv[1]), sys.argv[2], 1 << 30, 1 << 30, 2048)
while engine.tidy():
    pass
print(sys.modules.get("openvino_telemetry"), psutil.Process().memory_info().rss < 1 << 29)
"""
    command = [sys.executable, "-c", script, write_tiny_model(tmp_path), kind]

    assert subprocess.check_output(command, text=True) == "None True\n"
