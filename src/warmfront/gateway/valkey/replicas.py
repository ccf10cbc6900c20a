"""What gateway replicas share through Valkey: digests and figures, never a key or a prompt.

Each replica appends what it has served to two streams and follows them, so a request asks Valkey
nothing unless it would write a cold prefix. While Valkey is away, a replica carries on alone.
"""

import logging
import os
import secrets
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import count
from typing import Any

import msgspec
from valkey import Valkey, ValkeyError

from warmfront.errors import InputError
from warmfront.gateway.budget import BudgetError, FileBudget
from warmfront.gateway.valkey.budget import PREFIX, SharedBudget
from warmfront.monitor.keys import SECRET_VARIABLE
from warmfront.monitor.worker import Worker, log_fault
from warmfront.policy.bursts import HOLD_DEADLINE_S
from warmfront.policy.history import AnsweredRequest

logger = logging.getLogger(__name__)

PASSWORD_VARIABLE = "WARMFRONT_VALKEY_PASSWORD"

_ANSWERED, _ROWS = PREFIX + b"news", PREFIX + b"rows"
_STREAM_LENGTH = 20_000
_STREAM_TTL_S = 86_400
_BATCH = 200
_OUTBOX_BYTES = 16 * 2**20
_TIMEOUT_S = 1.0
_FOLLOW_MS = 500
_RETRY_S = 1.0
# Between full batches, so that catching up floods neither the ledger nor the interpreter.
_CATCH_UP_S = 0.05
_NAME_BYTES = 8
_AWAY = (ValkeyError, OSError)

_CLAIM = """
if redis.call('EXISTS', unpack(KEYS)) > 0 then return 0 end
for _, key in ipairs(KEYS) do redis.call('SET', key, ARGV[1], 'PX', ARGV[2]) end
return 1
"""
_RELEASE = """
for _, key in ipairs(KEYS) do
  if redis.call('GET', key) == ARGV[1] then redis.call('DEL', key) end
end
"""

_Command = tuple[Any, ...]


class Replicas:
    def __init__(
        self,
        url: str,
        own_budget: FileBudget,
        clock: Callable[[], float],
        learn: Callable[[AnsweredRequest], None],
        adopt_row: Callable[[bytes], None],
    ) -> None:
        self._valkey = _client(url)
        if not os.environ.get(SECRET_VARIABLE):
            logger.warning(
                "Give every replica the same %s, or each names a workspace differently.",
                SECRET_VARIABLE,
            )
        self.budget = SharedBudget(self._valkey, own_budget, clock)
        self._learn, self._adopt_row = learn, adopt_row
        self._name = secrets.token_bytes(_NAME_BYTES)
        self._serials = count(1)
        self._appending = threading.Lock()
        self._last_serials: dict[bytes, int] = {}
        self._up: bool | None = None
        self._closed = threading.Event()
        self._outbox: Worker[_Command] = Worker(
            self._send, name="warmfront-valkey-out", limit_bytes=_OUTBOX_BYTES
        )
        self._check()
        self._follower = threading.Thread(target=self._follow, name="warmfront-valkey", daemon=True)
        self._follower.start()

    @property
    def connected(self) -> bool:
        return bool(self._up)

    def claim(self, keys: Sequence[bytes], claim: str) -> bool:
        """Lead for all these prefixes, unless another request leads for any."""
        lease_ms = int(HOLD_DEADLINE_S * 1000)
        return self._ask("EVAL", _CLAIM, len(keys), *_leads(keys), claim, lease_ms) in (1, None)

    def is_claimed(self, keys: Sequence[bytes]) -> bool:
        return bool(self._ask("EXISTS", *_leads(keys)))

    def release(self, keys: Sequence[bytes], claim: str) -> None:
        """It returns at once, and takes effect after any request shared before it."""
        self._outbox.put(("EVAL", _RELEASE, len(keys), *_leads(keys), claim), 1000)

    def share_answered(self, answered: AnsweredRequest) -> None:
        self._append(_ANSWERED, msgspec.msgpack.encode(answered))

    def share_row(self, row: bytes) -> None:
        self._append(_ROWS, row)

    def close(self) -> None:
        self._closed.set()
        self._outbox.close(2 * _TIMEOUT_S)
        self._follower.join(2 * _TIMEOUT_S)
        self._valkey.close()

    def _append(self, stream: bytes, data: bytes) -> None:
        """An entry is numbered, since one whose answer was lost is sent again."""
        with self._appending:
            label = self._name + next(self._serials).to_bytes(8)
            command = ("XADD", stream, "MAXLEN", "~", _STREAM_LENGTH, "*", label, data)
            self._outbox.put(command, 1000 + len(data))

    def _ask(self, *command: Any) -> Any:
        """None while Valkey is away. Only the first request to find it so waits for a timeout."""
        if not self._up:
            return None
        try:
            return self._valkey.execute_command(*command)
        except _AWAY as error:
            self._note(error)
            return None

    def _send(self, commands: list[_Command]) -> None:
        """Keep trying, so that an outage leaves no gap in the other replicas' ledgers."""
        while commands:
            batch = self._valkey.pipeline(transaction=False)
            for command in commands:
                batch.execute_command(*command)
            batch.expire(_ANSWERED, _STREAM_TTL_S).expire(_ROWS, _STREAM_TTL_S)
            try:
                if self._up:
                    batch.execute()
                    return
            except _AWAY as error:
                self._note(error)
            if self._closed.wait(_RETRY_S):
                return

    def _follow(self) -> None:
        # From the start, so that a new replica knows what is warm already.
        read_to = {_ANSWERED: b"0", _ROWS: b"0"}
        while not self._closed.is_set():
            if not self._up and not self._check():
                self._closed.wait(_RETRY_S)
                continue
            try:
                with suppress(BudgetError):
                    self.budget.sync()
                for stream, entries in self._valkey.xread(read_to, _BATCH, _FOLLOW_MS):
                    for read_to[stream], fields in entries:
                        self._take(stream, fields)
                    if len(entries) == _BATCH and stream == _ROWS:
                        self._closed.wait(_CATCH_UP_S)
            except _AWAY as error:
                self._note(error)
                self._closed.wait(_RETRY_S)

    def _take(self, stream: bytes, fields: dict[bytes, bytes]) -> None:
        for label, data in fields.items():
            sender, serial = label[:_NAME_BYTES], int.from_bytes(label[_NAME_BYTES:])
            if sender == self._name or serial <= self._last_serials.get(stream + sender, 0):
                continue
            self._last_serials[stream + sender] = serial
            try:
                if stream == _ROWS:
                    self._adopt_row(data)
                else:
                    self._learn(msgspec.msgpack.decode(data, type=AnsweredRequest))
            except Exception as error:
                log_fault("Reading another replica's requests", error)

    def _check(self) -> bool:
        try:
            # A server that is full or read-only still answers a ping.
            self._valkey.set(PREFIX + b"probe", b"", px=1000)
        except _AWAY as error:
            self._note(error)
            return False
        self._up = True
        logger.info("Sharing with other replicas through Valkey.")
        return True

    def _note(self, error: Exception) -> None:
        was_up, self._up = self._up, False
        self.budget.suspend(error)
        if was_up is not False:
            logger.warning("Valkey is away (%s). Carrying on alone, without pings.", error)


def _client(url: str) -> Valkey:
    try:
        valkey = Valkey.from_url(
            url,
            password=os.environ.get(PASSWORD_VARIABLE),
            socket_timeout=_TIMEOUT_S,
            socket_connect_timeout=_TIMEOUT_S,
        )
        pool = valkey.connection_pool
        pool.connection_kwargs.update(decode_responses=False, protocol=2)
        # This refuses an unknown option of the URL, and connects to nothing.
        pool.connection_class(**pool.connection_kwargs)
    except (ValueError, TypeError, ValkeyError):
        # The URL may hold a password.
        raise InputError("Valkey's URL must look like valkey://HOST:6379/0.") from None
    return valkey


def _leads(keys: Sequence[bytes]) -> list[bytes]:
    return [PREFIX + b"lead:" + key.hex().encode() for key in keys]
