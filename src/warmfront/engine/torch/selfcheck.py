"""Checks the engine on this machine's device, with no network."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import torch

from warmfront.engine.base import Feed, Hardware, State
from warmfront.engine.choice import Choice, Logits, Sampling
from warmfront.engine.torch.engine import TorchEngine
from warmfront.engine.torch.rows import DeviceRows
from warmfront.engine.torch.samples import SAMPLES, write_sample
from warmfront.engine.trial import trial_prompt
from warmfront.models.model import Model
from warmfront.prompt.jsontext import encode

_PREFIX_TOKENS = 1050
_LETTERS = {
    "version": "1.0",
    "model": {"type": "BPE", "merges": [], "vocab": {chr(n): n for n in range(128)}},
}


class Outcome(NamedTuple):
    name: str
    error: float | None
    """From plain transformers, in standard deviations of its logits."""
    faults: list[str]


def check_samples(hardware: Hardware) -> Iterator[Outcome]:
    for architecture in SAMPLES:
        with TemporaryDirectory() as folder:
            write_sample(Path(folder), architecture)
            tokenizer = encode(_LETTERS).decode()
            model = Model(
                architecture, architecture, Path(folder), 4096, tokenizer, "", {}, frozenset(), ""
            )
            yield check_model(model, hardware, 256 << 20)
        torch.compiler.reset()


def check_model(model: Model, hardware: Hardware, pool_bytes: int | None = None) -> Outcome:
    try:
        engine = TorchEngine(model, 0, pool_bytes, 2048, hardware._replace(host_bytes=1 << 30))
        checks = {
            "cached logits differ from cold ones": engine.trial.is_exact,
            "no CUDA graph holds it": engine.has_graphs or not engine.info.on_device,
            "a restored state differs": _restores_exactly(engine, model),
            "tokens are drawn wrongly": _draws_rightly(engine),
        }
    except Exception as error:  # Whatever goes wrong is what the user wants to know.
        return Outcome(model.name, None, [f"{type(error).__name__}: {error}"])
    return Outcome(model.name, engine.trial.error, [name for name, ok in checks.items() if not ok])


def _restores_exactly(engine: TorchEngine, model: Model) -> bool:
    """A hit alone, against one batch of a hit, a state from host memory and one from bytes."""
    prompt, writer, host = trial_prompt(model, _PREFIX_TOKENS + 9), engine.open(), engine.host
    assert host is not None
    for start in range(0, _PREFIX_TOKENS, 350):
        engine.run([Feed(writer, prompt[start : start + 350], False, False)])
    snapshot = engine.snapshot(writer, _PREFIX_TOKENS)
    from_host, from_bytes = engine.open(), engine.open()
    for start in (0, _PREFIX_TOKENS)[: 1 + bool(engine.info.recurrent_pages)]:
        copy = host.offload(snapshot, start, _PREFIX_TOKENS)
        host.reload(from_host, copy)
        host.reload(from_bytes, host.stage(copy.read(), _PREFIX_TOKENS - start))
    while host.is_loading(from_bytes):
        pass

    def tails(*states: State) -> Logits:
        return engine.run(
            [Feed(each, prompt[_PREFIX_TOKENS:], False, True) for each in states]
        ).array()

    alone = tails(writer)
    together = tails(engine.open(snapshot), from_host, engine.open(snapshot), from_bytes)
    return bool((together == alone).all()) or not engine.trial.is_exact


def _draws_rightly(engine: TorchEngine) -> bool:
    """Evenly spaced draws must fall on each token in proportion."""
    logits = torch.full((1, 5000), -30.0, device=engine.device)
    logits[0, [7, 300, 4000, 4999]] = torch.tensor([4.0, 3, 2, 1], device=engine.device).log()
    choices = [Choice(Sampling(1, 3, 0.99), ((at + 0.5) / 9,)) for at in range(9)]
    chosen = DeviceRows(logits, [0]).choose([0] * 9, choices)()
    return np.array_equal([each.token for each in chosen], [7] * 4 + [300] * 3 + [4000] * 2)
