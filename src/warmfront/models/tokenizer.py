"""One face for two versions of `tokenizers`. 1.0 is the faster, and transformers needs 0.23."""

from typing import Any

import tokenizers


def load_tokenizer(spec_json: str) -> Any:
    """A tokenizer in whose input a special token's spelling is that token."""
    tokenizer: Any = tokenizers.Tokenizer.from_str(spec_json)
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


class TextTokenizer:
    """A tokenizer in whose input a special token's spelling is plain text."""

    def __init__(self, spec_json: str) -> None:
        self.tokenizer = load_tokenizer(spec_json)
        self._options = {"add_special_tokens": False}
        if hasattr(self.tokenizer, "encode_special_tokens"):
            self.tokenizer.encode_special_tokens = True
        else:
            self._options["encode_special_tokens"] = True

    def ids(self, text: str) -> list[int]:
        ids: list[int] = self.tokenizer.encode(text, **self._options).ids
        return ids
