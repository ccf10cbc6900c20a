"""The Numba engine's machine code on disk, and what it calls its state."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest

from support.engine_driver import start
from support.tiny_models import write_tiny_model
from warmfront.engine.numba import engine
from warmfront.engine.openvino.identity import state_fingerprint
from warmfront.models.loading import load_model
from warmfront.server.store.disk import Disk
from warmfront.server.store.segments import Segment

PROGRAM = """
from warmfront.engine.numba.runtime import entry_point

@entry_point
def answer():
    return 42

{before}
print(answer(), len(answer.stats.cache_hits))
"""
FULL_DISK = """
import resource, signal
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10))
"""


def run(folder, cache="cache", before=""):
    """What it printed, and its warnings."""
    if not (program := folder / "program.py").exists():
        program.write_text(PROGRAM.format(before=before))
    settings = os.environ | {"NUMBA_CACHE_DIR": str(folder / cache)}
    done = subprocess.run([sys.executable, program], env=settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip(), done.stderr


@pytest.mark.parametrize("suffix", ["nbc", "nbi"])
def test_an_empty_file_is_compiled_again_once(tmp_path, suffix):
    run(tmp_path)
    os.truncate(next(tmp_path.rglob(f"*.{suffix}")), 0)

    printed, warnings = run(tmp_path)

    assert printed == "42 0"
    assert "are damaged" in warnings
    assert run(tmp_path) == ("42 1", "")


def test_a_full_disk_costs_only_the_next_start(tmp_path):
    printed, warnings = run(tmp_path, before=FULL_DISK)

    assert printed == "42 0"
    assert "Make room there, or set NUMBA_CACHE_DIR" in warnings


def test_without_a_folder_to_write_in_no_machine_code_is_kept_elsewhere(tmp_path):
    assert run(tmp_path, cache="program.py/below a file")[0] == "42 0"
    assert not list(tmp_path.rglob("*.nb?"))


def test_new_arithmetic_gets_a_new_fingerprint(tmp_path, monkeypatch):
    before = start(folder := write_tiny_model(tmp_path), "numba").info.fingerprint
    monkeypatch.setattr(engine, "ARITHMETIC_VERSION", engine.ARITHMETIC_VERSION + 1)

    assert start(folder, "numba").info.fingerprint != before


@pytest.mark.parametrize(("bits", "tag"), [(16, []), (8, [8, "in squares"])])
def test_entries_under_the_released_fingerprint_open(tmp_path, bits, tag):
    folder, segment = write_tiny_model(tmp_path / "model"), Segment(f"{'0' * 64}.kv", 0, 32)
    ours = start(folder, "numba-f32", weight_bits=bits).info
    released = replace(ours, fingerprint=state_fingerprint(load_model(str(folder)), False, tag))
    disk = Disk(tmp_path / "disk", 1 << 20, released)
    list(disk.write_segment(segment, b"state"))
    disk.close()

    disk = Disk(tmp_path / "disk", 1 << 20, ours)

    assert ours.fingerprint != released.fingerprint
    assert disk.read_segment(segment) == b"state"
    disk.close()


def test_the_engine_starts_without_importing_openvino(tmp_path):
    program = (
        "import sys; from support.engine_driver import start; start(sys.argv[1], 'numba');"
        "assert 'openvino' not in sys.modules"
    )

    subprocess.run([sys.executable, "-c", program, write_tiny_model(tmp_path)], check=True)
