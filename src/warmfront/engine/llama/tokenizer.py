"""llama.cpp's own tokenizer, loaded without the weights."""

import weakref
from pathlib import Path

import llama_cpp as llama

from warmfront.engine.llama.context import load_file


class LlamaTokenizer:
    """Any thread may use it."""

    def __init__(self, path: Path) -> None:
        settings = llama.llama_model_default_params()
        settings.vocab_only = True
        handle = load_file(path, settings)
        weakref.finalize(self, llama.llama_model_free, handle).atexit = False
        self._vocabulary = llama.llama_model_get_vocab(handle)

    def ids(self, text: str) -> list[int]:
        """A control token's spelling is plain text."""
        raw = text.encode()
        ids = (llama.llama_token * (len(raw) + 1))()
        count = llama.llama_tokenize(self._vocabulary, raw, len(raw), ids, len(ids), False, False)
        return list(ids[:count])
