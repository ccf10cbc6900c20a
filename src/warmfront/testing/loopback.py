"""A small HTTP server on loopback, for clients that cannot take a transport."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple


class HttpReply(NamedTuple):
    status: int
    headers: dict[str, str]
    chunks: list[bytes]


Application = Callable[[str, str, Mapping[str, str], bytes], HttpReply]


class _LoopbackServer(ThreadingHTTPServer):
    request_queue_size = 1024
    application: Application


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _LoopbackServer

    def handle(self) -> None:
        with suppress(ConnectionError):
            super().handle()

    def do_POST(self) -> None:
        url = f"http://{self.headers.get('host', '')}{self.path}"
        answer = self.server.application(self.command, url, dict(self.headers), self._body())
        self.send_response(answer.status)
        for name, value in answer.headers.items():
            self.send_header(name, value)
        whole = "content-length" in answer.headers
        if not whole:
            self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        for chunk in answer.chunks if whole else (*answer.chunks, b""):
            self.wfile.write(chunk if whole else b"%x\r\n%s\r\n" % (len(chunk), chunk))

    do_GET = do_PUT = do_DELETE = do_POST  # noqa: N815

    def log_message(self, format: str, *args: Any) -> None:
        """A test's output is no place for an access log."""

    def _body(self) -> bytes:
        if self.headers.get("transfer-encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("content-length", 0)))
        chunks = []
        while size := int(self.rfile.readline().partition(b";")[0], 16):
            chunks.append(self.rfile.read(size))
            self.rfile.readline()
        self.rfile.readline()
        return b"".join(chunks)


@contextmanager
def serve(application: Application) -> Iterator[str]:
    with _LoopbackServer(("127.0.0.1", 0), _Handler) as server:
        server.application = application
        thread = threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
            thread.join()
