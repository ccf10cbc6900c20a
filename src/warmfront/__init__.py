"""Prompt caching for LLMs: a caching server, a gateway, and a report on every miss."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from warmfront.diagnosis.compare import Comparison
    from warmfront.diagnosis.results import Cause, Diagnosis, Miss, Pattern
    from warmfront.errors import InputError
    from warmfront.report.analysis import analyze, diff
    from warmfront.report.result import Report

__all__ = [
    "Cause",
    "Comparison",
    "Diagnosis",
    "InputError",
    "Miss",
    "Pattern",
    "Report",
    "analyze",
    "diff",
]

_MODULES = {
    "Cause": "diagnosis.results",
    "Comparison": "diagnosis.compare",
    "Diagnosis": "diagnosis.results",
    "InputError": "errors",
    "Miss": "diagnosis.results",
    "Pattern": "diagnosis.results",
    "Report": "report.result",
    "analyze": "report.analysis",
    "diff": "report.analysis",
}


def __getattr__(name: str) -> Any:
    # On first use, so that no command pays for the imports of another.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
