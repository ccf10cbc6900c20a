import pytest

from support.engine_driver import answer, random_tokens, relative_error, start
from support.tiny_models import write_tiny_model
from warmfront.engine import cores


@pytest.fixture
def quota_file(tmp_path, monkeypatch):
    monkeypatch.setattr(cores, "_QUOTA_FILE", tmp_path / "cpu.max")
    return tmp_path / "cpu.max"


@pytest.mark.parametrize(
    ("contents", "expected"),
    [("max 100000\n", None), ("250000 100000\n", 2), ("50000 100000\n", 1), (None, None)],
)
def test_a_containers_quota_is_read_in_whole_cores(quota_file, contents, expected):
    if contents:
        quota_file.write_text(contents)

    assert cores.quota_cores() == expected


def test_an_engine_keeps_to_the_quota(quota_file, tmp_path):
    folder = write_tiny_model(tmp_path / "model")
    free = start(folder, "openvino")
    quota_file.write_text("100000 100000\n")
    limited = start(folder, "openvino")

    logits = [answer(each, each.open(), random_tokens(40), steps=0) for each in (free, limited)]

    assert limited._request.get_compiled_model().get_property("INFERENCE_NUM_THREADS") == 1
    assert relative_error(*logits) < 0.1
