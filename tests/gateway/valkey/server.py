"""A real Valkey or Redis server on a free loopback port, to stop, freeze and restart."""

import signal
import socket
import subprocess
from contextlib import suppress

from support.gateway_harness import wait_until
from tests.programs import program


class ValkeyServer:
    def __init__(self, folder, *flags):
        self._program = program("valkey-server", "redis-server")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url = f"valkey://127.0.0.1:{self.port}/0"
        self._flags = ["--bind", "127.0.0.1", "--port", str(self.port), "--save", "", *flags]
        self._folder = folder

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def client(self):
        from valkey import Valkey

        return Valkey.from_url(self.url)

    def start(self, *flags):
        command = [self._program, *self._flags, *flags]
        self._process = subprocess.Popen(command, cwd=self._folder, stdout=subprocess.DEVNULL)
        wait_until(self._listens)

    def stop(self):
        self._process.kill()
        self._process.wait()

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)

    def _listens(self):
        assert self._process.poll() is None, "the server did not start"
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return True
