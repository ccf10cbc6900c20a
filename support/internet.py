"""One server on loopback that plays every HTTPS host, with an authority of its own.

It is reached as a forward proxy, or directly where all names resolve to it. So a client that is
given it can reach nothing else.
"""

import re
import socket
import ssl
import subprocess
from contextlib import suppress

from websockets.frames import Opcode
from websockets.server import ServerProtocol

from support.gateway_harness import Upstream, Visit
from warmfront.testing import FakeProvider

HOSTS = (
    "api.anthropic.com",
    "api.openai.com",
    "generativelanguage.googleapis.com",
    "openrouter.ai",
    "bedrock-runtime.eu-west-1.amazonaws.com",
    "llm.private.example",
    "files.example",
)
_MODEL_CALL = re.compile(r"(messages|completions|responses|[cC]ontent|converse)(\?|$)")


class _TlsVisit(Visit):
    def setup(self):
        if self.request.recv(1, socket.MSG_PEEK) == b"\x16":
            self.request = self.server.context.wrap_socket(self.request, server_side=True)
        super().setup()

    def _connect(self):
        self.server.tunnels.append((self.path, self.headers["proxy-authorization"]))
        self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
        self.setup()
        self.close_connection = False

    do_CONNECT = _connect  # noqa: N815

    def finish(self):
        super().finish()
        self.request.close()


class Internet(Upstream):
    """`visits` has every request. `ca_file` is the authority that clients must trust.

    `files.example` serves the folder `files`.
    """

    def __init__(self, folder, port=0):
        self.ca_file, self.context = _certificates(folder)
        self.files = folder / "files"
        self.tunnels, self.provider = [], FakeProvider()
        super().__init__(port, _TlsVisit)
        self.script = self.answer

    def answer(self, visit):
        if visit.headers["upgrade"] and "realtime" in visit.target:
            _echo(visit)
        elif visit.headers["upgrade"]:
            visit.answer(426, "")
        elif visit.headers["host"] == "files.example":
            self._send_file(visit)
        else:
            visit.answer_as(self.provider)

    def _send_file(self, visit):
        file = self.files / visit.target.partition("?")[0].strip("/")
        if file.is_dir():
            links = "".join(f'<a href="{each.name}">.</a>' for each in file.iterdir())
            visit.answer(200, links, [("content-type", "text/html")])
        else:
            visit.answer(*((200, file.read_bytes()) if file.is_file() else (404, "")))

    @property
    def calls(self):
        """Host, path and key of each request with a prompt in it."""
        return [
            (visit.headers["host"], visit.target.partition("?")[0], key_of(visit))
            for visit in self.visits
            if visit.command == "POST" and _MODEL_CALL.search(visit.target)
        ]


def key_of(visit):
    names = ("x-api-key", "x-goog-api-key", "authorization")
    return next(filter(None, map(visit.headers.get, names)), "").removeprefix("Bearer ")


def _echo(visit):
    protocol = ServerProtocol()
    head = "".join(f"{name}: {value}\r\n" for name, value in visit.headers.items())
    protocol.receive_data(f"{visit.requestline}\r\n{head}\r\n".encode())
    protocol.send_response(protocol.accept(protocol.events_received()[0]))
    visit.close_connection = True
    with suppress(OSError):
        while all(sending := protocol.data_to_send()):
            visit.wfile.write(b"".join(sending))
            if not (data := visit.rfile.read1()):
                return
            protocol.receive_data(data)
            for frame in protocol.events_received():
                if frame.opcode is Opcode.TEXT:
                    protocol.send_text(frame.data)
        visit.wfile.write(b"".join(sending))


def _certificates(folder):
    def make(name, *options):
        command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
        files = ["-keyout", folder / f"{name}.key", "-out", folder / f"{name}.pem"]
        subject = ["-subj", f"/O=Test {name}"]
        subprocess.run(
            [*command.split(), *files, *subject, *options], check=True, capture_output=True
        )

    names = ",".join(f"DNS:{host}" for host in HOSTS)
    make("root", "-addext", "keyUsage=keyCertSign")
    make(
        "hosts",
        *("-CA", folder / "root.pem", "-CAkey", folder / "root.key"),
        *("-addext", f"subjectAltName={names}", "-addext", "basicConstraints=CA:FALSE"),
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "hosts.pem", folder / "hosts.key")
    return folder / "root.pem", context
