"""The first pass over each file, on several cores where there are many files and much to parse."""

import os
import signal
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice

from warmfront.apis.exchange import Exchange
from warmfront.logs.files import READ_ERRORS, Found, LogFile, describe_read_error, open_log
from warmfront.logs.formats.base import Origin
from warmfront.logs.scanning import RawLine, Scanner

MAX_PROBLEMS_PER_FILE = 1000
"""Those beyond it are counted."""
LEAST_SHARED_BYTES = 32 * 2**20
"""Less than this is read sooner than processes start."""
_TASK_BYTES = 8 * 2**20
_LARGEST_SHARED_BYTES = 256 * 2**20
"""What a worker finds in a file is held whole until it is handed over."""


@dataclass(slots=True)
class Scan:
    """The other fields are complete once `items` has been read to its end."""

    file: LogFile
    items: Iterable[RawLine | Exchange] = ()
    problems: list[tuple[int, str]] = field(default_factory=list)
    unlisted_problems: int = 0
    is_companion: bool = False

    def note(self, line: int, message: str) -> None:
        if len(self.problems) < MAX_PROBLEMS_PER_FILE:
            self.problems.append((line, message))
        else:
            self.unlisted_problems += 1


def scan_files(found: Found, workers: int) -> Iterator[Scan]:
    """In the order of the files."""
    sizes = [_shareable_bytes(file) for file in found.logs] if workers > 1 else []
    if len(sizes) < 2 or sum(sizes) < LEAST_SHARED_BYTES or found.bodies:
        yield from (_scan(file, found) for file in found.logs)
        return
    from concurrent.futures import ProcessPoolExecutor

    # Only the parent answers Ctrl-C.
    ignoring = signal.SIGINT, signal.SIG_IGN
    with ProcessPoolExecutor(workers, initializer=signal.signal, initargs=ignoring) as pool:
        tasks = (
            (files, pool.submit(_scan_whole, files) if shared else None)
            for files, shared in _tasks(found.logs, sizes)
        )
        ahead = deque(islice(tasks, 2 * workers))
        while ahead:
            files, future = ahead.popleft()
            ahead.extend(islice(tasks, 1))
            yield from future.result() if future else (_scan(file, found) for file in files)


def _shareable_bytes(file: LogFile) -> int:
    """0 for a pipe, and for what may unpack to any size."""
    if file.name.endswith((".gz", ".zst")) or not os.path.isfile(file.name):
        return 0
    size = os.path.getsize(file.name)
    return size if size <= _LARGEST_SHARED_BYTES else 0


def _tasks(files: list[LogFile], sizes: list[int]) -> Iterator[tuple[list[LogFile], bool]]:
    batch: list[LogFile] = []
    batch_bytes = 0
    for file, size in zip(files, sizes, strict=True):
        if batch and (not size or batch_bytes >= _TASK_BYTES):
            yield batch, True
            batch, batch_bytes = [], 0
        if size:
            batch.append(file)
            batch_bytes += size
        else:
            yield [file], False
    yield batch, True


def _scan_whole(files: list[LogFile]) -> list[Scan]:
    scans = [_scan(file, Found()) for file in files]
    for scan in scans:
        scan.items = list(scan.items)
    return scans


def _scan(file: LogFile, found: Found) -> Scan:
    def items() -> Iterator[RawLine | Exchange]:
        scanner = Scanner(Origin(file.name, scan.note, found.find_body))
        try:
            with open_log(file.name) as (stream, in_place):
                yield from scanner.scan(stream, in_place=in_place)
        except READ_ERRORS as error:
            scan.note(0, describe_read_error(error))
        yield from scanner.finish()
        scan.is_companion = scanner.is_companion

    scan = Scan(file, items())
    return scan
