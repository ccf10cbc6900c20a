"""The latest request of each recent conversation, indexed so that no lookup scans them all."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice, repeat

from cachetools import LRUCache

from warmfront.diagnosis.limits import Limits
from warmfront.diagnosis.request import TrackedRequest
from warmfront.diagnosis.texts import text_of
from warmfront.prompt.model import BLOCK_OVERHEAD_BYTES, Block, Tier, memory_bytes, unshared_bytes

_MOST_CANDIDATES = 6
_MOST_HITS = 48
_LANDMARK_CHARS = 48
_LANDMARK_TOKENS = 64
_LANDMARK_BLOCKS = 4


@dataclass(slots=True, eq=False)
class Thread:
    """A chain of requests, each of which only appended to the one before."""

    last: TrackedRequest | None
    """None once forgotten."""
    size_bytes: int = 0
    former: "Thread | None" = None
    """The thread that this one is an edit of. The client may yet go back to it."""


class _RecentThreads(LRUCache[Thread, Thread]):
    def popitem(self) -> tuple[Thread, Thread]:
        thread, _ = super().popitem()
        thread.last = thread.former = None
        return thread, thread


class Threads:
    """An index entry is only a hint: the thread it names may have moved on, or be forgotten."""

    def __init__(self, limits: Limits) -> None:
        limit_bytes, self._shares_blocks = limits.threads_bytes, limits.shares_blocks
        self._threads = _RecentThreads(limit_bytes, lambda each: min(each.size_bytes, limit_bytes))
        self._indexes: dict[tuple[str, str], dict[bytes | str, Thread]] = {}
        self._hints = 0
        self._latest_s = -math.inf

    def by_content(self, request: TrackedRequest) -> Iterator[Thread]:
        """Threads that hold the request's blocks, those with its latest blocks first."""
        return self._look_up(request, reversed(request.digests))

    def by_key(self, request: TrackedRequest) -> Iterator[Thread]:
        """Threads that start as the request does, those that go furthest with it first."""
        return self._look_up(request, reversed(request.keys))

    def candidates(self, request: TrackedRequest) -> list[Thread]:
        """A few threads that the request may continue, or share its start with."""
        searches = (
            self.by_key(request),
            self.by_content(request),
            self._look_up(request, request.digests[: request.first_message + _LANDMARK_BLOCKS]),
            self._look_up(request, _landmarks(request)),
        )
        found: dict[Thread, None] = {}
        for search in searches:
            found.update(dict.fromkeys(islice(dict.fromkeys(search), _MOST_CANDIDATES)))
        return list(found)

    def extend(self, thread: Thread, request: TrackedRequest) -> None:
        """Make a request the last of the thread that it appends to."""
        known = len(thread.last.digests) if thread.last else 0
        self._store(thread, request, known)

    def start(self, request: TrackedRequest, former: Thread | None) -> None:
        """Begin a thread. Of a conversation that keeps being edited, two versions are kept."""
        if former is not None and former.former is not None:
            stale, former.former = former.former, None
            if stale.last and former.last and stale.last.start_s <= former.last.start_s:
                del self._threads[stale]
                stale.last = stale.former = None
        self._store(Thread(None, former=former), request, 0)

    def _look_up(self, request: TrackedRequest, hints: Iterable[bytes | str]) -> Iterator[Thread]:
        index = self._indexes.get(request.scope, {})
        threads = islice(filter(None, map(index.get, hints)), _MOST_HITS)
        return (thread for thread in threads if thread.last is not None)

    def _store(self, thread: Thread, request: TrackedRequest, known: int) -> None:
        thread.last = request
        if self._shares_blocks:
            thread.size_bytes += memory_bytes(request.prompt.blocks[known:])
        else:
            thread.size_bytes = unshared_bytes(request.prompt)
        # Taken out first, so that making room for it cannot forget it.
        self._threads.pop(thread, None)
        self._threads[thread] = thread
        self._index(thread, request, known)
        # A live block gives at most a few hints, so past this many, most are dead.
        if self._hints > 6 * max(thread.size_bytes, self._threads.maxsize) // BLOCK_OVERHEAD_BYTES:
            self._reindex()

    def _index(self, thread: Thread, request: TrackedRequest, known: int) -> None:
        hints: list[bytes | str] = [*request.digests[known:], *request.keys[known:]]
        if known == 0:
            hints += _landmarks(request)
        elif request.first_message:
            # Other conversations with the same head need to know when it was last used.
            hints.append(request.keys[request.first_message - 1])
        index = self._indexes.setdefault(request.scope, {})
        if request.start_s < self._latest_s:
            # One from before a restart must not hide a conversation that has gone on since.
            hints = [hint for hint in hints if not _is_newer(index.get(hint), request)]
        self._latest_s = max(self._latest_s, request.start_s)
        self._hints -= len(index)
        index.update(zip(hints, repeat(thread)))
        self._hints += len(index)

    def _reindex(self) -> None:
        self._indexes, self._hints = {}, 0
        for thread in sorted(self._threads, key=lambda each: each.last.start_s if each.last else 0):
            if thread.last is not None:
                self._index(thread, thread.last, 0)


def _is_newer(thread: Thread | None, request: TrackedRequest) -> bool:
    return bool(thread and thread.last and thread.last.start_s > request.start_s)


def _landmarks(request: TrackedRequest) -> list[str]:
    """Both ends and an early line of the first long texts, to find them after a small edit."""
    blocks = request.prompt.blocks
    system, messages = request.tier_start(Tier.SYSTEM), request.first_message
    first: list[Block] = [
        *blocks[system : min(messages, system + _LANDMARK_BLOCKS)],
        *blocks[messages : messages + _LANDMARK_BLOCKS],
    ]
    # A request for another model or cache key must not hide the one that is comparable.
    settings = [each for each in request.prompt.settings if each.tier is Tier.TOOLS]
    landmarks, root = [], f"{request.model}{hash(repr(settings))}"
    for block in first:
        if block.kind == "text" and block.tokens >= _LANDMARK_TOKENS:
            text = text_of(block)
            line = text.find("\n", _LANDMARK_CHARS) + 1
            starts = (0, line, len(text) - _LANDMARK_CHARS)
            landmarks += [root + text[start : start + _LANDMARK_CHARS] for start in starts]
    return landmarks
