import shutil
from pathlib import Path

import pytest


@pytest.fixture
def stored(tmp_path):
    """A copy of what commit 688ae82 wrote, made by write.py."""
    return shutil.copytree(Path(__file__).with_name("688ae82"), tmp_path / "stored")
