"""Read records again in any order, so that sorting them by time holds none in memory."""

import weakref
from tempfile import SpooledTemporaryFile
from typing import IO

from warmfront.errors import InputError

MAX_SPOOL_BYTES = 64 * 2**30
_MEMORY_BYTES = 32 * 2**20
_MAX_OPEN_FILES = 64


class Spool:
    """Plain files are read where they lie. Anything else goes to a temporary file with no name."""

    def __init__(self) -> None:
        self._files: dict[str, IO[bytes]] = {}
        self._spool = SpooledTemporaryFile(_MEMORY_BYTES)  # noqa: SIM115
        self._size_bytes = 0
        self._place: tuple[str | None, int] | None = None
        """Where the last read ended."""
        weakref.finalize(self, _close, self._files, self._spool)

    def append(self, data: bytes) -> int:
        """Keep the bytes and give their offset. All appends come before any read."""
        if self._size_bytes + len(data) > MAX_SPOOL_BYTES:
            raise InputError(
                f"Gzipped and piped logs may unpack to {MAX_SPOOL_BYTES >> 30} GiB in all. "
                "Unpack them to files first."
            )
        try:
            self._spool.write(data)
        except OSError as error:
            raise InputError(
                f"No room to unpack the logs ({error.strerror}). Set TMPDIR to a larger folder."
            ) from None
        self._size_bytes += len(data)
        return self._size_bytes - len(data)

    def read(self, path: str | None, offset: int, size_bytes: int) -> bytes:
        """Bytes of the file at a path, or with no path bytes that were appended."""
        file = self._spool if path is None else self._files.get(path) or self._open(path)
        # A log is mostly in order, and a seek costs a call to the system.
        if self._place != (path, offset):
            file.seek(offset)
        self._place = path, offset + size_bytes
        return file.read(size_bytes)

    def _open(self, path: str) -> IO[bytes]:
        if len(self._files) >= _MAX_OPEN_FILES:
            self._files.pop(next(iter(self._files))).close()
        file = self._files[path] = open(path, "rb")  # noqa: SIM115
        return file


def _close(files: dict[str, IO[bytes]], spool: IO[bytes]) -> None:
    for file in (*files.values(), spool):
        file.close()
