"""One keep-warm cap for all replicas, kept in Valkey.

Valkey may restart empty or from an old snapshot, or fail over, so it is not the record. Each
replica keeps its own charges on disk and a copy of the others' in memory. It states them all again
when it finds a new epoch, and nobody spends until all have had time to do so.
"""

import secrets
import threading
import time
from collections.abc import Callable
from typing import Any

from valkey import Valkey, ValkeyError

from warmfront.gateway.budget import DAY_S, BudgetError, Charge, FileBudget

PREFIX = b"{warmfront}:v1:"
GRACE_S = 10.0
SYNC_EVERY_S = 1.0

_KEYS = (PREFIX + b"budget", PREFIX + b"charge-times")
# A charge changes once, when its ping ends, which is well within this.
_SETTLED_AFTER_S = 90

# The hash holds each charge by id, with `total`, and the `epoch`, its `run` of the server and when
# it `opens`. Times are Valkey's own, since replicas' clocks differ.
_COMMON = f"""
local now = tonumber(redis.call('TIME')[1])
local run = string.match(redis.call('INFO', 'server'), 'run_id:(%x+)') or ''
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
# Arguments: the epoch that the replica knows, a name for a new one, its grace, and an age.
_SYNC = """
if redis.call('HGET', KEYS[1], 'run') ~= run then
  redis.call('HSET', KEYS[1], 'run', run, 'epoch', ARGV[2], 'opens', now + ARGV[3])
end
local epoch, opens = unpack(redis.call('HMGET', KEYS[1], 'epoch', 'opens'))
local settled = epoch == ARGV[1] and now > opens + ARGV[4]
local times = redis.call(
  'ZRANGEBYSCORE', KEYS[2], settled and now - ARGV[4] or '-inf', '+inf', 'WITHSCORES')
local charges = {}
for i = 1, #times, 2 do
  local amount = tonumber(redis.call('HGET', KEYS[1], times[i]) or 0)
  charges[#charges + 1] = {times[i], now - times[i + 1], amount}
end
return {epoch, charges}
"""
# Arguments: whether to replace what is there, then each charge's id, age and amount.
_STATE = """
for i = 2, #ARGV, 3 do
  if ARGV[1] == '1' or redis.call('HEXISTS', KEYS[1], ARGV[i]) == 0 then
    put(ARGV[i], now - ARGV[i + 1], ARGV[i + 2])
  end
end
"""
# Arguments: the epoch that the replica knows, the charge's id and amount, and the cap.
_RESERVE = """
local epoch, opens, total, began = unpack(
  redis.call('HMGET', KEYS[1], 'epoch', 'opens', 'total', 'run'))
if epoch ~= ARGV[1] or began ~= run or now < tonumber(opens) then return -1 end
if (total or 0) + ARGV[3] > tonumber(ARGV[4]) then return 0 end
put(ARGV[2], now, ARGV[3])
return 1
"""


class SharedBudget:
    def __init__(self, valkey: Valkey, own: FileBudget, clock: Callable[[], float]) -> None:
        self._valkey, self._own, self._clock = valkey, own, clock
        self._epoch = b""
        self._fault = "not reached yet"
        self._seen: dict[str, Charge] = {}
        self._next_sync_s = 0.0
        # Stated again halfway through its change, a charge would keep its earlier amount.
        self._changing = threading.Lock()

    def reserve(self, charge: Charge) -> bool:
        with self._changing:
            return self._reserve(charge)

    def _reserve(self, charge: Charge) -> bool:
        if not self._epoch:
            raise BudgetError(f"Valkey: {self._fault}")
        if not self._own.reserve(charge):
            return False
        granted = 0
        try:
            cap = self._own.cap_micro_usd
            granted = self._run(_RESERVE, self._epoch, charge.id, charge.micro_usd, cap)
        finally:
            if granted != 1:
                self._own.amend(charge._replace(micro_usd=0))
        if granted == -1:
            raise BudgetError("Valkey has just started")
        return bool(granted)

    def amend(self, charge: Charge) -> None:
        with self._changing:
            self._own.amend(charge)
            if self._epoch:
                self._state([charge], replace=True)

    def suspend(self, cause: Exception) -> None:
        """Spend nothing until the next `sync`, which then states every charge again."""
        self._epoch, self._fault = b"", str(cause)

    def sync(self) -> None:
        """Copy the latest charges, and give a Valkey that may have lost any all of them.

        Call it often, from one thread.
        """
        if time.monotonic() < self._next_sync_s or not self._own.cap_micro_usd:
            return
        self._next_sync_s = time.monotonic() + SYNC_EVERY_S
        known, now_s = self._epoch, self._clock()
        epoch, charges = self._run(_SYNC, known, secrets.token_hex(8), GRACE_S, _SETTLED_AFTER_S)
        self._seen = {name: c for name, c in self._seen.items() if c.at_s > now_s - DAY_S}
        for name, age_s, micro_usd in charges:
            self._seen[name.decode()] = Charge(name.decode(), now_s - age_s, micro_usd)
        if epoch != known:
            with self._changing:
                self._state(self._own.charges(now_s), replace=True)
                self._state(list(self._seen.values()), replace=False)
                self._epoch = epoch

    def _state(self, charges: list[Charge], *, replace: bool) -> None:
        now_s = self._clock()
        figures = (x for c in charges for x in (c.id, now_s - c.at_s, c.micro_usd))
        self._run(_STATE, int(replace), *figures)

    def _run(self, script: str, *arguments: Any) -> Any:
        try:
            return self._valkey.eval(_COMMON + script, len(_KEYS), *_KEYS, *arguments)
        except (ValkeyError, OSError) as error:
            self.suspend(error)
            raise BudgetError(f"Valkey: {error}") from None
