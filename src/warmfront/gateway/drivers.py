"""Carries out a `Call`'s steps up to the response that the client gets: blocking, or on a loop."""

import time
from collections.abc import Awaitable, Callable
from typing import Generic, NamedTuple, TypeVar

import anyio

from warmfront.gateway.call import BlockingCheck, Call, ReadError, Relay, Send, Wait
from warmfront.gateway.wire import Headers, Request, WholeResponse

Response = TypeVar("Response")


class Opened(NamedTuple, Generic[Response]):
    """A response whose head has come."""

    status: int
    headers: Headers
    response: Response
    body: bytes | None = None
    """If it has been read already, as an error is."""


def next_io(call: Call) -> Send | ReadError | Relay:
    """Block through any waiting, up to the next step that needs the upstream or the client."""
    while True:
        match step := call.next_step():
            case Wait(seconds):
                time.sleep(seconds)
            case BlockingCheck(check):
                call.checked(check())
            case _:
                return step


async def next_io_async(call: Call) -> Send | ReadError | Relay:
    while True:
        step = await anyio.to_thread.run_sync(call.next_step) if call.is_slow else call.next_step()
        match step:
            case Wait(seconds):
                await anyio.sleep(seconds)
            case BlockingCheck(check):
                call.checked(await anyio.to_thread.run_sync(check))
            case _:
                return step


def drive(
    call: Call, send: Callable[[Request], Opened[Response]], read: Callable[[Response], bytes]
) -> Opened[Response]:
    """`read` gives a whole body, and closes its response."""
    while not isinstance(step := next_io(call), Relay):
        if isinstance(step, Send):
            opened = send(step.request)
            call.responded(opened.status, opened.headers)
        else:
            opened = _with_error(call, opened, read(opened.response))
    return opened


async def drive_async(
    call: Call,
    send: Callable[[Request], Awaitable[Opened[Response]]],
    read: Callable[[Response], Awaitable[bytes]],
) -> Opened[Response]:
    while not isinstance(step := await next_io_async(call), Relay):
        if isinstance(step, Send):
            opened = await send(step.request)
            call.responded(opened.status, opened.headers)
        else:
            opened = _with_error(call, opened, await read(opened.response))
    return opened


def _with_error(call: Call, opened: Opened[Response], body: bytes) -> Opened[Response]:
    call.error_read(WholeResponse(opened.status, opened.headers, body))
    return opened._replace(body=body)
