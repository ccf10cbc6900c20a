"""Limits on uploads, and a queue whose slots the workspaces share fairly."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from starlette.requests import Request

from warmfront.apis.errors import ApiError

MAX_BODY_BYTES = 32 * 2**20
MAX_UPLOADING_BYTES = 8 * MAX_BODY_BYTES
"""For each workspace."""
STALL_S = 30.0
UPLOAD_S = 300.0


@dataclass(eq=False)
class QueueSlot:
    workspace: str
    displace: Callable[[], None] | None = None
    """Refuses its request. It is set only until that has begun to answer."""


class RequestQueue:
    """Call it on the server's event loop."""

    def __init__(self, max_queue: int) -> None:
        self._max_queue = max_queue
        self._slots: dict[QueueSlot, None] = {}
        self._uploading_bytes: Counter[str] = Counter()

    async def read_body(self, request: Request, workspace: str) -> bytes:
        """An upload holds no slot in the queue, so a stalled one keeps nobody out."""
        too_large = ApiError(413, f"Request exceeds the maximum size of {MAX_BODY_BYTES >> 20} MB.")
        if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
            raise too_large
        chunks, size, now_s = [], 0, asyncio.get_running_loop().time
        deadline_s = now_s() + UPLOAD_S
        try:
            async with asyncio.timeout(STALL_S) as timeout:
                async for chunk in request.stream():
                    chunks.append(chunk)
                    size += len(chunk)
                    self._uploading_bytes[workspace] += len(chunk)
                    if size > MAX_BODY_BYTES:
                        raise too_large
                    if self._uploading_bytes[workspace] > MAX_UPLOADING_BYTES:
                        raise ApiError(529, "Overloaded: too many large uploads at once.")
                    timeout.reschedule(min(now_s() + STALL_S, deadline_s))
        except TimeoutError:
            raise ApiError(408, "The request body did not arrive in time.") from None
        finally:
            self._uploading_bytes -= Counter({workspace: size})
        return b"".join(chunks)

    @contextmanager
    def slot(self, workspace: str) -> Iterator[QueueSlot]:
        if len(self._slots) >= self._max_queue:
            self._make_room(workspace)
        self._slots[slot := QueueSlot(workspace)] = None
        try:
            yield slot
        finally:
            self._slots.pop(slot, None)

    def overloaded(self) -> ApiError:
        return ApiError(529, f"Overloaded: {self._max_queue} requests are in the queue.")

    def _make_room(self, workspace: str) -> None:
        """Displace the newest request of the workspace that holds most, if that evens them out."""
        held = Counter(slot.workspace for slot in self._slots)
        newest_first = (slot for slot in reversed(self._slots) if slot.displace)
        slot = max(newest_first, key=lambda slot: held[slot.workspace], default=None)
        if not slot or not slot.displace or held[slot.workspace] < held[workspace] + 2:
            raise self.overloaded()
        del self._slots[slot]
        slot.displace()
