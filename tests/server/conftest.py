from functools import cache

import pytest

from support.engine_driver import TORCH
from support.tiny_models import write_tiny_model
from tests.server.fakes import FakeEngine
from tests.server.on_torch import TinyModel


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny") / "model")


@pytest.fixture(scope="session")
def torch_models(tmp_path_factory):
    return cache(lambda kind: TinyModel(tmp_path_factory.mktemp(kind), kind))


@pytest.fixture(params=["fake", TORCH])
def model(request, torch_models):
    """What makes a `Rig`'s engine."""
    return FakeEngine if request.param == "fake" else torch_models(request.param)
