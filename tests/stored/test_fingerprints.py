"""The digests that name converted models and that guard the disk tier, as 688ae82 made them.

An engine's own fingerprint also covers the CPU, so only what goes into it is pinned.
"""

from dataclasses import replace
from hashlib import sha256

import pytest

from support.tiny_models import write_tiny_model
from tests.engine.ggufs import folder_to_gguf
from warmfront.engine.llama.state import _SavedPlane
from warmfront.engine.loader import load_engine
from warmfront.engine.page_memory import PlaneShape
from warmfront.models.gguf_export import as_gguf
from warmfront.models.loading import load_model


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("WARMFRONT_CACHE_DIR", str(tmp_path / "cache"))
    return write_tiny_model(tmp_path / "tiny")


def test_a_model_folder_keeps_its_fingerprint(folder):
    (folder / "model.safetensors").write_bytes(b"weights")

    assert load_model(str(folder)).fingerprint.startswith("ce65d9df1b2d2c69ec37fdbbdfb5f305")


def test_the_tokenizer_rebuilt_from_a_gguf_file_keeps_its_spelling(folder, tmp_path):
    model = load_model(str(folder_to_gguf(folder, tmp_path / "tiny.gguf")))

    assert sha256(model.tokenizer_json.encode()).hexdigest().startswith("a566e57cc8e00a175cf36c2c")


def test_converted_models_keep_their_folders(folder, tmp_path):
    model = replace(load_model(str(folder)), fingerprint="fixed")

    as_gguf(model)
    load_engine(model, "openvino", 0, 1 << 20, 64)

    assert (tmp_path / "cache/gguf/d659759824cfa924a7ece06a4b898171/model.gguf").exists()
    # This one changes, as it should, with the version of OpenVINO or of the graph.
    assert (tmp_path / "cache/openvino/20cd1d2c49e25a4c04888fdd7be0cd9d/model.xml").exists()


def test_the_llama_cpp_state_format_keeps_its_spelling():
    spelling = "_Part(header=b'\\x01', shape=PlaneShape(lanes=1, token_bytes=12))"

    assert repr(_SavedPlane(b"\1", PlaneShape(1, 12))) == spelling
