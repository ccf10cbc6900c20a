"""A GGUF copy of SmolLM2, for llama.cpp and llama-server."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
from gguf import LlamaFileType, TokenType

from warmfront.models.checkpoint import LazyTensor, read_checkpoint
from warmfront.models.gguf_export import write_gguf
from warmfront.models.model import Model
from warmfront.models.user_cache import build_once


def gguf_copy(model: Model, kind: LlamaFileType) -> Path:
    """The model's weights and tokenizer in one file."""

    def convert(folder: Path) -> None:
        checkpoint = read_checkpoint(model.path)
        if kind is LlamaFileType.MOSTLY_F16:
            tensors = {
                name: LazyTensor(each.shape, lambda each=each: each.read().astype(np.float16))
                for name, each in checkpoint.tensors.items()
            }
            checkpoint = replace(checkpoint, tensors=tensors)
        tokenizer = json.loads(model.tokenizer_json)
        vocabulary = tokenizer["model"]["vocab"]
        tokens = sorted(vocabulary, key=vocabulary.get)
        control = {token["content"] for token in tokenizer["added_tokens"]}
        kinds = [TokenType.CONTROL if token in control else TokenType.NORMAL for token in tokens]
        metadata = {
            "general.name": model.name,
            "general.file_type": int(kind),
            "tokenizer.ggml.model": "gpt2",
            "tokenizer.ggml.pre": "smollm",
            "tokenizer.ggml.tokens": tokens,
            "tokenizer.ggml.token_type": [*map(int, kinds)],
            "tokenizer.ggml.merges": tokenizer["model"]["merges"],
            "tokenizer.ggml.bos_token_id": vocabulary["<|im_start|>"],
            "tokenizer.ggml.eos_token_id": vocabulary["<|im_end|>"],
            "tokenizer.chat_template": model.chat_template,
        }
        write_gguf(checkpoint, folder / "model.gguf", metadata)

    return build_once(f"benchmarks/{model.fingerprint[:32]}-{kind.name}", convert) / "model.gguf"
