"""The user's cache folder: converted models, and the digests of large files."""

import hashlib
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock
from rich.console import Console
from rich.text import Text

from warmfront.errors import InputError


def cache_folder() -> Path:
    """Where work that can be redone is kept. Deleting the folder loses only time."""
    if chosen := os.environ.get("WARMFRONT_CACHE_DIR"):
        return Path(chosen).expanduser()
    default = Path.home() / ("Library/Caches" if sys.platform == "darwin" else ".cache")
    return Path(os.environ.get("XDG_CACHE_HOME") or default) / "warmfront"


@contextmanager
def progress(activity: str) -> Iterator[None]:
    """Say what is taking time: a spinner on a terminal, and a plain line in a log."""
    console = Console(stderr=True)
    if console.is_terminal:
        with console.status(Text(activity)):
            yield
    else:
        print(activity, file=sys.stderr, flush=True)
        yield


def build_once(name: str, build: Callable[[Path], object]) -> Path:
    """The cached folder `name`, filled by `build` if it is not there yet.

    The folder appears whole or not at all, and of several processes only one builds it.
    """
    folder = cache_folder() / name
    if folder.is_dir():
        return folder
    draft = folder.with_name(f"{folder.name}.partial")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_name(f"{folder.name}.lock")):
            if not folder.is_dir():
                _build(draft, build, folder)
    except OSError as error:
        raise InputError(
            f"Cannot write {folder}: {error}. Make room there, or set WARMFRONT_CACHE_DIR to "
            "another folder."
        ) from error
    return folder


def _build(draft: Path, build: Callable[[Path], object], folder: Path) -> None:
    shutil.rmtree(draft, ignore_errors=True)  # Left by a process that was killed.
    draft.mkdir()
    try:
        build(draft)
        for path in draft.iterdir():
            with path.open("rb+") as file:
                os.fsync(file.fileno())
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def digest_of(*parts: object) -> str:
    """A digest of plain values, each kept apart from the next."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def file_digest(path: Path) -> str:
    """The SHA-256 of a file's contents, remembered until the file changes."""
    status = path.stat()
    # A copy can keep the size and the modification time, but never the change time.
    key = digest_of(
        str(path.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    )

    def remember(folder: Path) -> None:
        with progress(f"Reading {path.name}"), path.open("rb") as file:
            (folder / "sha256").write_text(hashlib.file_digest(file, "sha256").hexdigest())

    return (build_once(f"digests/{key[:32]}", remember) / "sha256").read_text()
