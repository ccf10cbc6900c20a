"""A model on disk."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Model:
    """A model on disk, with all that the server needs to talk to it."""

    name: str
    architecture: str
    path: Path
    """The folder of safetensors files, or the GGUF file."""
    context_tokens: int
    tokenizer_json: str
    """The tokenizer, in the format of the `tokenizers` library."""
    chat_template: str
    template_tokens: Mapping[str, str]
    """What chat templates call `bos_token`, `eos_token` and so on."""
    stop_token_ids: frozenset[int]
    fingerprint: str
    """Changes whenever the weights, the configuration, the tokenizer or the template do."""
    sampling: Mapping[str, float] = field(default_factory=dict)
    """Those of temperature, top_p, top_k, min_p and repetition_penalty that its makers state."""
    adds_bos: bool = False
    """Whether a prompt starts with `bos_token`, even if the template does not write it."""
    unknown_split: str | None = None
    """A pre-tokenizer that `tokenizer_json` lacks, so that it cannot encode text."""
