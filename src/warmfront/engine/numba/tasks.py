"""How threads share a pass. It is a list of stages, each cut into tasks that are numbered through.

A thread draws a number, waits until every task of the earlier stages is done, and does its own. So
nobody waits for a thread that is late, or that never comes.
"""

import numpy as np
from numpy.typing import NDArray

from warmfront.engine.numba.runtime import Ir, Operand, call, instruction, ir, kernel, types
from warmfront.engine.numba.vectors import I32, I64

Counters = NDArray[np.int64]
_DONE = 16  # Not in the cache line of the numbers drawn.
_SPINS = 256


def new_counters() -> Counters:
    return np.zeros(_DONE + 1, np.int64)


@kernel
def draw(counters: Counters) -> int:
    number: int = _increment(counters)
    return number


@kernel
def finish(counters: Counters) -> None:
    _increment(counters[_DONE:])


@kernel
def wait_for(counters: Counters, tasks: int) -> None:
    spins = 0
    while _latest(counters[_DONE:]) < tasks:
        spins += 1
        if spins < _SPINS:
            _pause()
        else:
            _give_way()  # The thread that is awaited may need this very core.


@instruction(types.int64)
def _increment(builder: Ir, counter: Operand) -> Ir:
    return builder.atomic_rmw("add", counter.value, I64(1), "acq_rel")


@instruction(types.int64)
def _latest(builder: Ir, counter: Operand) -> Ir:
    return builder.load_atomic(counter.value, "acquire", 8)


@instruction(types.void)
def _pause(builder: Ir) -> None:
    call(builder, "llvm.x86.sse2.pause", ir.VoidType())


@instruction(types.void)
def _give_way(builder: Ir) -> None:
    call(builder, "sched_yield", I32)
