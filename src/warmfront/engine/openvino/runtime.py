"""OpenVINO, imported so that it reports nothing. Import it from here and nowhere else."""

# ruff: noqa: E402
import sys

# OpenVINO sends a usage event as it is imported, unless this module cannot be.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

import openvino as ov
from openvino import opset13 as ops
from openvino.op import _PagedAttentionExtension as PagedAttention

__all__ = ["PagedAttention", "ops", "ov"]
