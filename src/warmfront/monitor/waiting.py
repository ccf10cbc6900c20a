"""The requests that have gone upstream and have no answer yet."""

import time
from itertools import count
from typing import NamedTuple


class WaitingRequest(NamedTuple):
    workspace: str
    since_s: float


class Waiting:
    """Any thread may call it."""

    def __init__(self) -> None:
        self._tickets = count()
        self._requests: dict[int, WaitingRequest] = {}

    def add(self, workspace: str) -> int:
        ticket = next(self._tickets)
        self._requests[ticket] = WaitingRequest(workspace, time.time())
        return ticket

    def remove(self, ticket: int | None) -> None:
        if ticket is not None:
            self._requests.pop(ticket, None)

    def requests(self) -> list[WaitingRequest]:
        """Those that have waited longest come first."""
        return list(self._requests.copy().values())
