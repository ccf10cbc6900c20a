"""One keep-warm cap for all replicas, kept in Valkey.

Valkey may restart empty, so it is not the record. Each replica keeps its own charges on disk and
states them again when it finds a new epoch, and nobody spends until all have had time to do so.
"""

import secrets
import time
from collections.abc import Callable
from typing import Any

from valkey import Valkey, ValkeyError

from warmfront.gateway.budget import DAY_S, BudgetError, Charge, FileBudget

PREFIX = b"{warmfront}:v1:"
GRACE_S = 10.0

_KEYS = (PREFIX + b"budget", PREFIX + b"charge-times")
_CHECK_EVERY_S = 1.0

# The hash holds each charge by id, with `total`, `epoch` and `opens`. Times are Valkey's own,
# since replicas' clocks differ.
_COMMON = f"""
local now = tonumber(redis.call('TIME')[1])
local function put(id, at, amount)
  local before = tonumber(redis.call('HGET', KEYS[1], id) or 0)
  redis.call('HSET', KEYS[1], id, amount)
  redis.call('HINCRBY', KEYS[1], 'total', string.format('%d', amount - before))
  redis.call('ZADD', KEYS[2], 'NX', at, id)
end
for _, id in ipairs(redis.call('ZRANGEBYSCORE', KEYS[2], '-inf', now - {DAY_S} - 1)) do
  put(id, 0, 0)
  redis.call('HDEL', KEYS[1], id)
  redis.call('ZREM', KEYS[2], id)
end
"""
_EPOCH = """
if redis.call('HSETNX', KEYS[1], 'epoch', ARGV[1]) == 1 then
  redis.call('HSET', KEYS[1], 'opens', now + ARGV[2])
end
return redis.call('HGET', KEYS[1], 'epoch')
"""
_STATE = """
for i = 1, #ARGV, 3 do put(ARGV[i], now - ARGV[i + 1], ARGV[i + 2]) end
"""
_RESERVE = """
local epoch, opens, total = unpack(redis.call('HMGET', KEYS[1], 'epoch', 'opens', 'total'))
if epoch ~= ARGV[1] or now < tonumber(opens) then return -1 end
if (total or 0) + ARGV[3] > tonumber(ARGV[4]) then return 0 end
put(ARGV[2], now, ARGV[3])
return 1
"""


class SharedBudget:
    def __init__(self, valkey: Valkey, own: FileBudget, clock: Callable[[], float]) -> None:
        self._valkey, self._own, self._clock = valkey, own, clock
        self._epoch = b""
        self._next_check_s = 0.0

    def reserve(self, charge: Charge) -> bool:
        if not self._own.reserve(charge):
            return False
        granted = 0
        try:
            cap = self._own.cap_micro_usd
            granted = self._run(_RESERVE, self._epoch, charge.id, charge.micro_usd, cap)
        finally:
            if granted != 1:
                self._own.settle(charge._replace(micro_usd=0))
        if granted == -1:
            raise BudgetError("Valkey has just started")
        return bool(granted)

    def settle(self, charge: Charge) -> None:
        self._own.settle(charge)
        self._state([charge])

    def restate(self) -> None:
        """Tell a Valkey that has started afresh what this replica has spent. Call it often."""
        if time.monotonic() < self._next_check_s or not self._own.cap_micro_usd:
            return
        self._next_check_s = time.monotonic() + _CHECK_EVERY_S
        epoch = self._run(_EPOCH, secrets.token_hex(8), GRACE_S)
        if epoch != self._epoch:
            self._state(self._own.charges(self._clock()))
            self._epoch = epoch

    def _state(self, charges: list[Charge]) -> None:
        now_s = self._clock()
        self._run(_STATE, *(x for c in charges for x in (c.id, now_s - c.at_s, c.micro_usd)))

    def _run(self, script: str, *arguments: Any) -> Any:
        try:
            return self._valkey.eval(_COMMON + script, len(_KEYS), *_KEYS, *arguments)
        except (ValkeyError, OSError):
            raise BudgetError("Valkey is away") from None
