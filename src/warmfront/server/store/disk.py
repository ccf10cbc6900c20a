"""The files of the disk tier.

An entry is one `.entry` record and a `.kv` file for each of its segments.

Each file is a 16-byte XXH3 checksum and a payload. The checksum also covers the format version, the
engine's fingerprint and the file's name. So a file that is torn, damaged, renamed or from another
model fails the same check, and is a miss. That is also why nothing needs `fsync`.

Each server locks a numbered folder, which holds one model's entries. Nothing is deleted but files
with the names that are given here, in such a folder, and never another model's live entries.
"""

import itertools
import math
import os
import re
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from datetime import date
from pathlib import Path

import msgspec
import xxhash
from filelock import BaseFileLock, FileLock, Timeout

from warmfront.cache.prompt_cache import Entry
from warmfront.engine.base import EngineInfo
from warmfront.errors import InputError
from warmfront.server.store.quota import Quota, Units
from warmfront.server.store.segments import Segment, identity_of, units_of

_CHECKSUM_BYTES = 16
_DRAFT_NAME = "writing"
_OWN_NAME = re.compile(rf"[0-9a-f]{{64}}\.(kv|entry)|{_DRAFT_NAME}")
# A request that arrives waits for one such piece at most: a millisecond or two.
_PIECE_BYTES = 1 << 20
# Per segment: the engine's own framing, the file system's rounding and a share of the record.
_OVERHEAD_BYTES = 16_384


class Record(msgspec.Struct, frozen=True, omit_defaults=True):
    """All that a restart needs to know of an entry. It holds neither text nor token ids."""

    key: bytes
    aliases: tuple[bytes, ...]
    workspace: str
    segments: tuple[Segment, ...]
    ttl_s: int
    used_s: float
    day: date | None = None

    @property
    def entry(self) -> Entry:
        return Entry(self.ttl_s, self.used_s, -math.inf)


class Disk:
    """One server's folder of entries. Servers that share a state folder each lock their own."""

    def __init__(self, root: Path, capacity_bytes: int, info: EngineInfo) -> None:
        self.quota = Quota(capacity_bytes)
        self._info = info
        self._identity = identity_of(info.fingerprint)
        self._written: set[str] = set()
        try:
            self._folder, self._lock = self._claim_folder(root)
        except OSError as error:
            raise InputError(f"cannot keep the disk tier in {root}: {error.strerror}") from error

    def close(self) -> None:
        self._lock.release()

    def units_of(self, segments: Iterable[Segment]) -> Units:
        return units_of(segments, self._info, _OVERHEAD_BYTES)

    def recover(self) -> list[Record]:
        """The sound records whose segments exist, the last used first. Follow with `sweep`."""
        self._written = {path.name for path in _own_files(self._folder, ".kv")}
        payloads = map(self._read, _own_files(self._folder, ".entry"))
        records = (msgspec.msgpack.decode(data, type=Record) for data in payloads if data)
        whole = (record for record in records if all(map(self.has, record.segments)))
        return sorted(whole, key=lambda record: -record.used_s)

    def sweep(self, records: Iterable[Record]) -> None:
        """Delete every file of ours that these records do not need."""
        self._written -= _delete_all_but(self._folder, records)

    def has(self, segment: Segment) -> bool:
        return segment.name in self._written

    def read_segment(self, segment: Segment) -> bytes | None:
        """None if the file is missing, damaged or foreign."""
        return self._read(self._folder / segment.name)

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

    def _claim_folder(self, root: Path) -> tuple[Path, BaseFileLock]:
        """A free folder with this model's entries, or else an empty one."""
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        root.chmod(0o700)
        with _turn_in(root):
            numbered = (root / str(number) for number in itertools.count())
            folders = itertools.chain(
                filter(self._holds_this_model, _folders(root)), filter(_is_unused, numbered)
            )
            folder, lock = next(_lock_each(folders))
            folder.mkdir(mode=0o700, exist_ok=True)
        return folder, lock

    def _holds_this_model(self, folder: Path) -> bool:
        samples = [*_own_files(folder, ".entry"), *_own_files(folder, ".kv")[:1]]
        return any(self._read(path) is not None for path in samples)

    def _identities(self) -> Iterator[bytes]:
        yield self._identity
        if former := self._info.former_fingerprint:
            yield identity_of(former())

    def _read(self, path: Path) -> bytes | None:
        try:
            with path.open("rb", buffering=0) as file:
                checksum, payload = file.read(_CHECKSUM_BYTES), file.readall()
        except OSError:
            return None
        sound = (_checksum(each, path.name, payload) for each in self._identities())
        return payload if checksum in sound else None

    def _write(self, name: str, payload: bytes) -> Generator[bool, None, None]:
        draft = self._folder / _DRAFT_NAME
        try:
            with open(draft, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                file.write(_checksum(self._identity, name, payload))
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


def delete_expired(root: Path, now_s: float) -> None:
    """Delete the expired entries, of any model, in the folders that no server holds."""
    if not _folders(root):
        return
    with suppress(OSError), _turn_in(root):
        for folder, lock in _lock_each(filter(_own_files, _folders(root))):
            with suppress(OSError):
                records = filter(None, map(_unchecked_record, _own_files(folder, ".entry")))
                _delete_all_but(folder, (one for one in records if now_s < one.entry.expires_s))
                folder.rmdir()  # Only if it is empty.
            lock.release()


def _checksum(identity: bytes, name: str, payload: bytes) -> bytes:
    checksum = xxhash.xxh3_128(identity + name.encode())
    checksum.update(payload)
    return checksum.digest()


def _unchecked_record(path: Path) -> Record | None:
    """Only a server with the same model can check the checksum."""
    try:
        return msgspec.msgpack.decode(path.read_bytes()[_CHECKSUM_BYTES:], type=Record)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None


def _delete_all_but(folder: Path, records: Iterable[Record]) -> set[str]:
    needed = set()
    for record in records:
        needed |= {_record_name(record.key), *(segment.name for segment in record.segments)}
    unneeded = {path.name for path in _own_files(folder)} - needed
    for name in unneeded:
        with suppress(OSError):
            (folder / name).unlink()
    return unneeded


def _folders(root: Path) -> list[Path]:
    numbered = (path for path in root.glob("*/") if re.fullmatch("0|[1-9][0-9]*", path.name))
    return sorted(numbered, key=lambda path: int(path.name))


def _own_files(folder: Path, suffix: str = "") -> list[Path]:
    return [path for path in folder.glob(f"*{suffix}") if _OWN_NAME.fullmatch(path.name)]


def _is_unused(folder: Path) -> bool:
    try:
        return set(os.listdir(folder)) <= {_DRAFT_NAME}
    except OSError:
        return not os.path.lexists(folder)


def _turn_in(root: Path) -> BaseFileLock:
    """Servers that start together take turns, so that none passes over a folder being tidied."""
    return FileLock(root / "lock", mode=0o600)


def _lock_each(folders: Iterable[Path]) -> Iterator[tuple[Path, BaseFileLock]]:
    """The folders that no server holds, each with its lock for the caller to release."""
    for folder in folders:
        lock = FileLock(folder.parent / f"lock-{folder.name}", 0, mode=0o600, thread_local=False)
        try:
            lock.acquire()
        except Timeout:
            continue
        yield folder, lock


def _record_name(key: bytes) -> str:
    return f"{key.hex()}.entry"
