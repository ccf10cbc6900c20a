"""Write transformers.npz: what transformers computes from our tiny models' files.

Run `python -m tests.engine.from_transformers` where torch and transformers are installed.
"""

import tempfile
from pathlib import Path

import numpy as np

from support.tiny_models import write_tiny_hybrid, write_tiny_model

LOGITS_FILE = Path(__file__).with_name("transformers.npz")
PROMPT = np.random.default_rng(7).integers(3, 270, 604).tolist()
LAST = 5
"""The logits after so many last tokens are kept."""


def write_falsely_tied(folder):
    write_tiny_model(folder)
    config = folder / "config.json"
    config.write_text(config.read_text().replace('embeddings": false', 'embeddings": true'))
    return folder


def main():
    import torch
    from transformers import AutoModelForCausalLM

    logits = {}
    for name, write in {"hybrid": write_tiny_hybrid, "falsely_tied": write_falsely_tied}.items():
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            model, loading = AutoModelForCausalLM.from_pretrained(
                write(Path(folder)), dtype=torch.float32, output_loading_info=True
            )
            assert not loading["missing_keys"], loading
            logits[name] = model(torch.tensor([PROMPT])).logits[0, -LAST:].numpy()
    np.savez(LOGITS_FILE, **logits)


if __name__ == "__main__":
    main()
