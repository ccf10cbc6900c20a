"""What can be told of a model without its weights, which is enough to choose an engine."""

from pathlib import Path
from typing import NamedTuple

from warmfront.models.architecture import ARCHITECTURES, DecoderConfig, UnsupportedFeatureError
from warmfront.models.checkpoint import read_checkpoint, unsupported_in_gguf
from warmfront.models.folder import parse_config, read_text_settings
from warmfront.models.gguf_file import read_gguf
from warmfront.models.gguf_tokenizer import unknown_split


class Outline(NamedTuple):
    is_gguf: bool
    unsupported: str | None = None
    """A feature that rules out the decoder that warmfront builds by itself."""
    config: DecoderConfig | None = None
    """That decoder's sizes, if they are known."""
    quantisation: str | None = None
    """The method, in quantised safetensors."""


def outline_of(path: Path) -> Outline:
    if not path.is_dir():
        split = unknown_split(read_gguf(path).metadata)
        unsupported = unsupported_in_gguf(path) or (split and f"the {split} pre-tokenizer")
        return Outline(True, unsupported, None if unsupported else read_checkpoint(path).config)
    stated = read_text_settings(path).get("quantization_config")
    method = str(stated.get("quant_method", "such")) if isinstance(stated, dict) else None
    try:
        return Outline(False, None, parse_config(path), method)
    except UnsupportedFeatureError as error:
        return Outline(False, str(error), None, method)


def outline_of_gguf(architecture: str | None) -> Outline:
    """From the first bytes of a file, which may not reach the architecture's name."""
    built = architecture is None or architecture in ARCHITECTURES
    return Outline(True, None if built else f"the {architecture} architecture")
