"""Connections whose bytes are passed on unread: tunnels and WebSockets."""

import asyncio
import ssl
from base64 import b64encode
from contextlib import suppress

from yarl import URL

from warmfront.gateway.wire import CONNECT_TIMEOUT_S, tunnel_for
from warmfront.web.protocol import Streams

_CHUNK_BYTES = 2**18


async def connect(url: URL, trust: ssl.SSLContext, *, tls: bool = False) -> Streams:
    """A connection to the URL's host, through the environment's forward proxy if it has one."""
    outer = URL(tunnel) if (tunnel := tunnel_for(str(url.origin()))) else None
    first = outer or url
    async with asyncio.timeout(CONNECT_TIMEOUT_S):
        reader, writer = await asyncio.open_connection(
            first.raw_host, first.port, ssl=trust if outer and outer.scheme == "https" else None
        )
        try:
            if outer:
                await _ask_for_tunnel((reader, writer), outer, url)
            if tls:
                await writer.start_tls(trust, server_hostname=url.raw_host)
        except BaseException:
            writer.close()
            raise
    return reader, writer


async def _ask_for_tunnel(streams: Streams, outer: URL, url: URL) -> None:
    authority = f"{url.host_subcomponent}:{url.port}"
    lines = [f"CONNECT {authority} HTTP/1.1", f"Host: {authority}"]
    if outer.user or outer.password:
        login = b64encode(f"{outer.user or ''}:{outer.password or ''}".encode()).decode()
        lines.append(f"Proxy-Authorization: Basic {login}")
    streams[1].write("\r\n".join([*lines, "", ""]).encode())
    try:
        head = await streams[0].readuntil(b"\r\n\r\n")
    except (asyncio.IncompleteReadError, asyncio.LimitOverrunError):
        head = b""
    if not head.partition(b" ")[2].startswith(b"2"):
        raise ConnectionRefusedError(0, "the forward proxy refused the tunnel")


async def join(one: Streams, other: Streams) -> None:
    """Copy both ways until both ends have finished, or one breaks. Then close `other`."""
    try:
        async with asyncio.TaskGroup() as copying:
            copying.create_task(_copy(one[0], other[1]))
            copying.create_task(_copy(other[0], one[1]))
    except* (OSError, RuntimeError):
        # uvloop raises the second for a write to a connection that has closed.
        pass
    finally:
        other[1].close()


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    while chunk := await reader.read(_CHUNK_BYTES):
        writer.write(chunk)
        await writer.drain()
    with suppress(OSError, RuntimeError):
        if writer.can_write_eof():
            writer.write_eof()
        else:
            writer.close()
