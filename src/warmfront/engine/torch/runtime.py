"""The device, and waiting for it."""

from importlib.util import find_spec
from typing import Any, TypeAlias

import torch
from numpy.typing import NDArray

Tensor: TypeAlias = torch.Tensor


def gpu_obstacle() -> str | None:
    if not torch.cuda.is_available():
        return f"PyTorch {torch.__version__} was built without CUDA, or for a newer driver."
    if torch.cuda.get_device_capability() < (8, 0):
        return f"{torch.cuda.get_device_name()} has no bf16. Use --engine llama-cpp."
    return None if find_spec("triton") else "Triton is not installed."


def first_line(error: Exception) -> str:
    """PyTorch and transformers follow it with pages of advice."""
    return str(error).strip().partition("\n")[0]


def to_device(array: NDArray[Any], device: Any) -> Tensor:
    """A plain copy would wait for the pass that is under way."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


class Mark:
    """The present point in the current stream's work. On a CPU, that is already done."""

    def __init__(self, device: Any) -> None:
        self._event = torch.cuda.current_stream().record_event() if device.type == "cuda" else None

    @property
    def is_reached(self) -> bool:
        return self._event is None or bool(self._event.query())

    def wait(self) -> None:
        if self._event is not None:
            self._event.synchronize()

    def hold_stream(self) -> None:
        """Have the current stream wait for it, and not the caller."""
        if self._event is not None:
            self._event.wait()
