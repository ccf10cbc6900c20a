"""`warmfront check-gpu`."""

import argparse

from warmfront.engine.base import Hardware
from warmfront.engine.hardware import sees_nvidia_gpu
from warmfront.engine.loader import find_model, require_installed
from warmfront.errors import InputError
from warmfront.report.terminal.text import plain


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        nargs="?",
        metavar="MODEL",
        help="check this model (default: a tiny one of each architecture, with no network)",
    )
    parser.add_argument("--cpu", action="store_true", help="check the same engine on the CPU")


def run(arguments: argparse.Namespace) -> int:
    if not arguments.cpu and not sees_nvidia_gpu():
        raise InputError("No NVIDIA GPU is visible. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES.")
    require_installed("torch")
    from warmfront.engine.torch import selfcheck
    from warmfront.engine.torch.runtime import gpu_obstacle

    if not arguments.cpu and (obstacle := gpu_obstacle()):
        raise InputError(obstacle)
    hardware, failed = Hardware(gpu_layers=0 if arguments.cpu else None), False
    outcomes = (
        [selfcheck.check_model(find_model(arguments.model, "torch", hardware)[0], hardware)]
        if arguments.model
        else selfcheck.check_samples(hardware)
    )
    for name, error, faults in outcomes:
        distance = "" if error is None else f" ({error:.3f} deviations from transformers)"
        verdict = f"FAILED: {'; '.join(faults)}" if faults else "ok"
        print(plain(f"{name:<18} {verdict}{distance}"), flush=True)
        failed |= bool(faults)
    return int(failed)
