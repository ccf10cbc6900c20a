"""A model of Qwen3-8B's shape that needs no download, and that can copy a file.

Its weights are random, but for the head. That is the table of embeddings in another order, and the
layers add little to a token's embedding, so each word is followed by one fixed other word. A *file*
is a walk along that order. Begun on one, the model writes the rest of it, as a trained model does
when it rewrites a file. Other text is in no such order, so nothing in it can be guessed.
"""

import json
from itertools import islice, product
from pathlib import Path
from string import ascii_lowercase

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from support.tiny_models import CHATML, tiny_tokenizer
from warmfront.models.user_cache import build_once

QWEN3_8B = {
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151_936,
}
TINY = QWEN3_8B | {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64, "vocab_size": 20_000}
WIDE = QWEN3_8B | {"num_hidden_layers": 2, "vocab_size": 2048}
"""For a CPU. With so few layers, a whole vocabulary would be most of the weights."""
_FIRST_WORD = 259  # After the control tokens and the bytes.
# The next word's logit. The others' are near zero, so at temperature 1 it is taken half the time.
_CERTAINTY = 12.0


def words(shape: dict[str, int]) -> list[str]:
    """Each is one token, and in a file is followed by the next."""
    spellings = (
        letters for size in (1, 2, 3, 4) for letters in product(ascii_lowercase, repeat=size)
    )
    return [" " + "".join(each) for each in islice(spellings, shape["vocab_size"] - _FIRST_WORD)]


def shaped_model(shape: dict[str, int]) -> Path:
    """Written once, into the cache folder: 16 GB at full size."""
    name = f"benchmarks/qwen3-{shape['hidden_size']}x{shape['num_hidden_layers']}"
    return build_once(name, lambda folder: _write(folder, shape))


def _write(folder: Path, shape: dict[str, int]) -> None:
    random, size = np.random.default_rng(0), shape["vocab_size"]
    width, inner, head = shape["hidden_size"], shape["intermediate_size"], shape["head_dim"]
    queries, keys = head * shape["num_attention_heads"], head * shape["num_key_value_heads"]
    noise = random.standard_normal(2 * inner * width, np.float32) * 0.2 * width**-0.5
    noise, homes = noise.astype(ml_dtypes.bfloat16), {}

    def matrix(rows: int, columns: int) -> np.ndarray:
        return noise[random.integers(inner * width) :][: rows * columns].reshape(rows, columns)

    def save(part: str, tensors: dict[str, np.ndarray]) -> None:
        tensors = {f"{name}.weight": x.astype(ml_dtypes.bfloat16) for name, x in tensors.items()}
        save_file(tensors, folder / f"{part}.safetensors", {"format": "pt"})
        homes.update(dict.fromkeys(tensors, f"{part}.safetensors"))

    table = random.standard_normal((size, width), np.float32)
    following = np.zeros_like(table)
    following[_FIRST_WORD:] = np.roll(table[_FIRST_WORD:], 1, axis=0) * (_CERTAINTY / width)
    save("ends", {"model.embed_tokens": table, "lm_head": following, "model.norm": np.ones(width)})
    for at in range(shape["num_hidden_layers"]):
        layer = {
            "input_layernorm": np.ones(width),
            "post_attention_layernorm": np.ones(width),
            "self_attn.q_norm": np.ones(head),
            "self_attn.k_norm": np.ones(head),
            "self_attn.q_proj": matrix(queries, width),
            "self_attn.k_proj": matrix(keys, width),
            "self_attn.v_proj": matrix(keys, width),
            "self_attn.o_proj": matrix(width, queries),
            "mlp.gate_proj": matrix(inner, width),
            "mlp.up_proj": matrix(inner, width),
            "mlp.down_proj": matrix(width, inner),
        }
        save(f"layer-{at}", {f"model.layers.{at}.{name}": each for name, each in layer.items()})

    tokenizer, spelt = tiny_tokenizer(), [word.replace(" ", "Ġ") for word in words(shape)]
    tokens = [*islice(tokenizer["model"]["vocab"], _FIRST_WORD), *spelt]
    tokenizer["model"]["vocab"] = {token: at for at, token in enumerate(tokens)}
    tokenizer["model"]["merges"] = [f"{word[:-1]} {word[-1]}" for word in spelt]
    settings = {"model_type": "qwen3", "max_position_embeddings": 40_960, "rope_theta": 1e6}
    settings |= {"rms_norm_eps": 1e-6, "tie_word_embeddings": False, "eos_token_id": 2}
    files = {
        "config.json": shape | settings,
        "tokenizer.json": tokenizer,
        "tokenizer_config.json": {"chat_template": CHATML, "eos_token": "<|im_end|>"},
        "model.safetensors.index.json": {"metadata": {}, "weight_map": homes},
    }
    for name, contents in files.items():
        (folder / name).write_text(json.dumps(contents))
