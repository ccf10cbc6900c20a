"""Find the files that the user named, and open them."""

import gzip
import os
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from io import BufferedReader, RawIOBase
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, cast

from warmfront.apis.codings import zstd
from warmfront.apis.fields import RecordError
from warmfront.errors import InputError
from warmfront.ledger import find_ledger
from warmfront.ledger.schema import APPLICATION_ID, FILE_NAME
from warmfront.logs.values import MAX_DOCUMENT_OBJECTS, MAX_RECORD_BYTES, check_objects

PathName = str | os.PathLike[str]

STANDARD_INPUT = "-"
READ_ERRORS = (OSError, EOFError, zlib.error, zstd.ZstdError)
HEAD_BYTES = 2**18

SQLITE_MAGIC = b"SQLite format 3\0"

_APPLICATION_ID = slice(68, 72)
"""Where an SQLite file says whose it is."""
_NO_LOGS = ("auth.json", ".db-wal", ".db-shm")
"""Agents keep these beside their logs. The first holds keys."""
_BEDROCK_BODIES = ("_input.json.gz", "_output.json.gz", "_input.json", "_output.json")


class LogFile(NamedTuple):
    name: str
    named: bool
    """Whether the user named it, rather than a folder that holds it."""


@dataclass
class Found:
    logs: list[LogFile] = field(default_factory=list)
    ledgers: list[Path] = field(default_factory=list)
    bodies: dict[str, str] = field(default_factory=dict)
    """The paths of bodies that Bedrock stored apart from its log, by file name."""

    def find_body(self, s3_path: str) -> bytes | None:
        path = self.bodies.get(s3_path.rpartition("/")[2].removesuffix(".gz"))
        return None if path is None else read_file(path)


def find_files(paths: Iterable[PathName]) -> Found:
    """Each file once, however often it is named. Hidden files in a folder are left alone."""
    found = Found()
    seen = set()
    for file in (file for path in paths for file in _expand(os.fspath(path))):
        if (real := os.path.realpath(file.name)) in seen:
            continue
        seen.add(real)
        path = Path(file.name)
        if path.parent.name == "data" and file.name.endswith(_BEDROCK_BODIES):
            found.bodies[path.name.removesuffix(".gz")] = file.name
        elif file.named and file.name != STANDARD_INPUT and _is_ledger(path):
            found.ledgers.append(path)
        else:
            found.logs.append(file)
    return found


def _is_ledger(path: Path) -> bool:
    """opencode's log is an SQLite file too."""
    if find_ledger(path) is None or path.name == FILE_NAME:
        return path.name == FILE_NAME
    with path.open("rb") as file:
        return int.from_bytes(file.read(_APPLICATION_ID.stop)[_APPLICATION_ID]) == APPLICATION_ID


def _expand(name: str) -> Iterator[LogFile]:
    if name != STANDARD_INPUT and not os.path.exists(name):
        raise InputError(f"{name}: there is no such file or folder")
    if name == STANDARD_INPUT or not os.path.isdir(name):
        yield LogFile(name, named=True)
        return
    for folder, subfolders, names in os.walk(name, onerror=_refuse_folder):
        if ledger := find_ledger(Path(folder)):
            # The rest of a state folder is secrets and KV pages.
            subfolders.clear()
            yield LogFile(str(ledger), named=True)
            continue
        subfolders[:] = sorted(each for each in subfolders if not each.startswith("."))
        kept = (n for n in sorted(names) if not n.startswith(".") and not n.endswith(_NO_LOGS))
        paths = (os.path.join(folder, each) for each in kept)
        yield from (LogFile(path, named=False) for path in paths if os.path.isfile(path))


def _refuse_folder(error: OSError) -> None:
    raise InputError(f"{error.filename}: {describe_read_error(error)}")


@contextmanager
def open_log(name: str) -> Iterator[tuple[BufferedReader, bool]]:
    """The file's plain bytes, and whether they can be read again at the same offsets.

    The first `peek` gives a whole head of the file, even from a pipe.
    """
    with ExitStack() as stack:
        piped = name == STANDARD_INPUT
        source: BinaryIO = sys.stdin.buffer if piped else stack.enter_context(open(name, "rb"))
        stream: BufferedReader = BufferedReader(_Filling(source), HEAD_BYTES)
        head = stream.peek()
        if not head.startswith((b"\x1f\x8b", b"\x28\xb5\x2f\xfd")):
            yield stream, not piped and os.path.isfile(name)
            return
        gzipped = head.startswith(b"\x1f")
        unzipped = gzip.GzipFile(fileobj=stream) if gzipped else zstd.ZstdFile(stream)
        stack.callback(unzipped.close)
        yield BufferedReader(_Filling(cast(BinaryIO, unzipped)), HEAD_BYTES), False


class _Filling(RawIOBase):
    """Fills each buffer, and on damage hands over what came before it, then raises."""

    def __init__(self, source: BinaryIO) -> None:
        self._source = cast(BufferedReader, source)
        self._error: Exception | None = None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        filled = 0
        try:
            while self._error is None and filled < len(buffer):
                if not (count := self._source.readinto1(buffer[filled:])):
                    break
                filled += count
        except READ_ERRORS as error:
            self._error = error
        if self._error and not filled:
            raise self._error
        return filled


def read_file(name: str) -> bytes:
    try:
        with open_log(name) as (stream, _):
            return read_whole(stream)
    except READ_ERRORS as error:
        raise RecordError(f"{name}: {describe_read_error(error)}") from None


def read_whole(stream: BufferedReader) -> bytes:
    chunks, size = [], 0
    while chunk := stream.read(HEAD_BYTES):
        chunks.append(chunk)
        if (size := size + len(chunk)) > MAX_RECORD_BYTES:
            raise RecordError(f"one document of more than {MAX_RECORD_BYTES >> 20} MiB; split it")
    data = b"".join(chunks)
    check_objects(data, MAX_DOCUMENT_OBJECTS)
    return data


def describe_read_error(error: Exception) -> str:
    if isinstance(error, EOFError):
        return "the compressed data is cut off before its end"
    if isinstance(error, gzip.BadGzipFile | zlib.error | zstd.ZstdError):
        return f"the {'zstd' if isinstance(error, zstd.ZstdError) else 'gzip'} data is damaged"
    return f"cannot be read: {getattr(error, 'strerror', None) or error}"
