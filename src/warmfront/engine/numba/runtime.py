"""Numba, set up for these kernels. Import it from here and nowhere else."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import numba
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.core.caching import FunctionCache
from numba.core.codegen import get_host_cpu_features

from warmfront.models import quantised
from warmfront.models.user_cache import cache_folder, digest_of

__all__ = ["cgutils", "extending", "ir", "types"]

logger = logging.getLogger(__name__)

Function = TypeVar("Function", bound=Callable[..., Any])
Ir = Any
"""A builder, type or value of llvmlite's."""

_CHOSEN = numba.config.CPU_FEATURES
FEATURES = (get_host_cpu_features() if _CHOSEN is None else _CHOSEN).split(",")
"""Of the CPU that Numba compiles for."""
# Numba would notice a change only in the file of a cached function, not in those that it calls.
_FILES = [*sorted(Path(__file__).parent.glob("*.py")), Path(quantised.__file__)]
_SOURCES = digest_of(*map(Path.read_bytes, _FILES), numba.config.BOUNDSCHECK)
_FOLDER = Path(numba.config.CACHE_DIR or cache_folder() / "kernels", _SOURCES[:32])
numba.config.CACHE_DIR = str(_FOLDER)
# Kernels allocate nothing, so they need not count references. Nor do they reorder arithmetic.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}


class Operand(NamedTuple):
    type: Any
    """Numba's type, or for an array that of its elements."""
    value: Ir
    """For an array, the address of its first element."""


class _MachineCode(FunctionCache):  # type: ignore[misc]
    """Files that are damaged, or that cannot be written, cost only the time to compile."""

    def load_overload(self, *key: Any) -> Any:
        try:
            return super().load_overload(*key)
        except Exception as error:  # Unpickling can raise anything.
            logger.warning("The compiled kernels in %s are damaged (%r).", _FOLDER, error)
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, *entry: Any) -> None:
        try:
            super().save_overload(*entry)
        except Exception as error:
            logger.warning(
                "Cannot keep the compiled kernels in %s (%s), so the next start compiles again. "
                "Make room there, or set NUMBA_CACHE_DIR.",
                _FOLDER,
                error,
            )


def kernel(function: Function) -> Function:
    """Compile a function for other kernels to call."""
    return cast(Function, numba.njit(function, no_cpython_wrapper=True, **_OPTIONS))


def inlined(function: Function) -> Function:
    """A kernel that is too short, or has too many arguments, to be worth a call."""
    return cast(
        Function, numba.njit(function, no_cpython_wrapper=True, inline="always", **_OPTIONS)
    )


def entry_point(function: Function) -> Function:
    """Compile a function for Python to call, and keep its machine code on disk."""
    compiled = numba.njit(function, nogil=True, **_OPTIONS)
    with suppress(RuntimeError):  # No folder can be written, so every start compiles.
        cache = _MachineCode(function)
        # Numba falls back on folders whose names say nothing of `_SOURCES`.
        if Path(cache.cache_path).is_relative_to(_FOLDER):
            compiled._cache = cache
    return cast(Function, compiled)


def instruction(result: Any) -> Callable[[Callable[..., Ir]], Callable[..., Any]]:
    """Let kernels call a function that writes LLVM's IR, given a builder and `Operand`s."""

    def decorate(emit: Callable[..., Ir]) -> Callable[..., Any]:
        def generate(context: Any, builder: Ir, signature: Any, values: Sequence[Ir]) -> Ir:
            operands = [
                Operand(kind.dtype, context.make_array(kind)(context, builder, value).data)
                if isinstance(kind, types.Array)
                else Operand(kind, value)
                for kind, value in zip(signature.args, values, strict=True)
            ]
            return emit(builder, *operands)

        @wraps(emit)
        def infer(_: object, *kinds: Any) -> Any:
            return result(*kinds), generate

        return cast(Callable[..., Any], extending.intrinsic(infer))

    return decorate


def call(builder: Ir, name: str, result: Ir, *values: Ir, **options: Any) -> Ir:
    """Call one of LLVM's intrinsics, or a function of the C library."""
    signature = ir.FunctionType(result, [value.type for value in values])
    function = cgutils.get_or_insert_function(builder.module, signature, name)
    return builder.call(function, values, **options)
