"""The files of the disk tier.

An entry is one `.entry` record and a list of `.kv` segments of up to 512 tokens. A segment is named
by the workspace and every token up to its end, so the entries of a conversation share segments.

Each file is a 16-byte XXH3 checksum and a payload. The checksum also covers the format version, the
engine's fingerprint and the file's name. So a file that is torn, damaged, renamed or from another
model fails the same check, and is a miss. That is also why nothing needs `fsync`.
"""

import itertools
import os
import shutil
from collections.abc import Generator, Iterable
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

import msgspec
import xxhash
from filelock import BaseFileLock, FileLock, Timeout

from warmfront.engine.base import EngineInfo
from warmfront.errors import InputError
from warmfront.server.scheduling.jobs import Tokens
from warmfront.server.store.quota import Quota, Units

FORMAT_VERSION = 1
SEGMENT_TOKENS = 512

_CHECKSUM_BYTES = 16
# A request that arrives waits for one such piece at most: a millisecond or two.
_PIECE_BYTES = 1 << 20
# Per segment: the engine's own framing, the file system's rounding and a share of the record.
_OVERHEAD_BYTES = 16_384


class Segment(NamedTuple):
    name: str
    start: int
    stop: int


class Record(msgspec.Struct, frozen=True):
    """All that a restart needs to know of an entry. It holds neither text nor token ids."""

    key: bytes
    aliases: tuple[bytes, ...]
    workspace: str
    segments: tuple[Segment, ...]
    ttl_s: int
    used_s: float


class Disk:
    """One server's folder of entries. Servers that share a state folder each lock their own."""

    def __init__(self, root: Path, capacity_bytes: int, info: EngineInfo) -> None:
        self.quota = Quota(capacity_bytes)
        self._info = info
        self._identity = f"warmfront-kv-{FORMAT_VERSION}\n{info.fingerprint}\n".encode()
        self._written: set[str] = set()
        try:
            self._folder, self._lock = _claim_folder(root)
        except OSError as error:
            raise InputError(f"cannot keep the disk tier in {root}: {error.strerror}") from error

    def close(self) -> None:
        self._lock.release()

    def segments_of(self, workspace: str, tokens: Tokens) -> tuple[Segment, ...]:
        chain = sha256(self._identity + sha256(workspace.encode()).digest())
        segments = []
        for start in range(0, len(tokens.ids), SEGMENT_TOKENS):
            stop = min(start + SEGMENT_TOKENS, len(tokens.ids))
            chain.update(sha256(tokens.ids[start:stop].tobytes()).digest())
            if self._info.split_sensitive:
                cuts = tokens.cuts[(start < tokens.cuts) & (tokens.cuts < stop)]
                chain.update(sha256(cuts.tobytes()).digest())
            segments.append(Segment(f"{chain.hexdigest()}.kv", start, stop))
        return tuple(segments)

    def units_of(self, segments: Iterable[Segment]) -> Units:
        page_tokens, page_bytes = self._info.page_tokens, self._info.page_bytes
        return {
            name: -(-(stop - start) // page_tokens) * page_bytes + _OVERHEAD_BYTES
            for name, start, stop in segments
        }

    def recover(self) -> list[Record]:
        """The sound records whose segments exist, the last used first. Follow with `sweep`."""
        self._written = {path.name for path in self._folder.glob("*.kv")}
        payloads = (self._read(path.name) for path in self._folder.glob("*.entry"))
        records = (msgspec.msgpack.decode(data, type=Record) for data in payloads if data)
        whole = (record for record in records if all(map(self.has, record.segments)))
        return sorted(whole, key=lambda record: -record.used_s)

    def sweep(self, records: Iterable[Record]) -> None:
        """Delete every file that these records do not need."""
        needed = set()
        for record in records:
            needed |= {_record_name(record.key), *(segment.name for segment in record.segments)}
        for path in self._folder.iterdir():
            if path.name not in needed:
                self._delete(path.name)

    def has(self, segment: Segment) -> bool:
        return segment.name in self._written

    def read_segment(self, segment: Segment) -> bytes | None:
        """None if the file is missing, damaged or foreign."""
        return self._read(segment.name)

    def write_segment(self, segment: Segment, data: bytes) -> Generator[bool, None, None]:
        """Yields while pieces are left. Finish it or close it before any other write."""
        yield from self._write(segment.name, data)
        self._written.add(segment.name)

    def write_record(self, record: Record) -> None:
        list(self._write(_record_name(record.key), msgspec.msgpack.encode(record)))

    def release(self, key: bytes, workspace: str, segments: Iterable[Segment]) -> None:
        """Delete an entry's record, and the segments that no other entry needs."""
        self._delete(_record_name(key))
        for name in self.quota.release(workspace, self.units_of(segments)):
            self._delete(str(name))

    def _checksum(self, name: str, payload: bytes) -> bytes:
        checksum = xxhash.xxh3_128(self._identity + name.encode())
        checksum.update(payload)
        return checksum.digest()

    def _read(self, name: str) -> bytes | None:
        try:
            with (self._folder / name).open("rb", buffering=0) as file:
                checksum, payload = file.read(_CHECKSUM_BYTES), file.readall()
        except OSError:
            return None
        return payload if checksum == self._checksum(name, payload) else None

    def _write(self, name: str, payload: bytes) -> Generator[bool, None, None]:
        draft = self._folder / "writing"
        try:
            with open(draft, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                file.write(self._checksum(name, payload))
                for start in range(0, len(payload), _PIECE_BYTES):
                    if start:
                        yield True
                    file.write(memoryview(payload)[start : start + _PIECE_BYTES])
            draft.replace(self._folder / name)
        except (OSError, GeneratorExit):
            self._delete(draft.name)
            raise

    def _delete(self, name: str) -> None:
        self._written.discard(name)
        with suppress(OSError):
            (self._folder / name).unlink()


def delete_abandoned(root: Path, used_before_s: float) -> None:
    """Delete the folders that no server holds and that none has written to since a given time."""
    for folder in root.glob("[0-9]*/"):
        with suppress(OSError), _lock_of(folder):
            if folder.is_dir() and folder.stat().st_mtime < used_before_s:
                shutil.rmtree(folder)


def _claim_folder(root: Path) -> tuple[Path, BaseFileLock]:
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    root.chmod(0o700)
    for number in itertools.count():
        folder = root / str(number)
        lock = _lock_of(folder)
        with suppress(Timeout):
            lock.acquire()
            break
    folder.mkdir(mode=0o700, exist_ok=True)
    return folder, lock


def _lock_of(folder: Path) -> BaseFileLock:
    return FileLock(folder.parent / f"lock-{folder.name}", 0, mode=0o600, thread_local=False)


def _record_name(key: bytes) -> str:
    return f"{key.hex()}.entry"
