"""OpenVINO, imported so that it reports nothing. Import it from here and nowhere else."""

# ruff: noqa: E402
import sys
from functools import cache
from pathlib import Path
from typing import Any

# OpenVINO sends a usage event as it is imported, unless this module cannot be.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

import openvino as ov
from openvino import opset13 as ops
from openvino.op import _PagedAttentionExtension as PagedAttention
from openvino.utils.node_factory import NodeFactory

__all__ = ["PagedAttention", "ops", "ov", "plugin_ops"]


@cache
def plugin_ops() -> Any:
    """Builds the operations that only the CPU plugin defines. It must outlive them."""
    factory = NodeFactory("opset13")
    factory.add_extension(next(Path(ov.__file__).with_name("libs").glob("*intel_cpu_plugin*")))
    return factory
