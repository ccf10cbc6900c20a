"""Read the settings of a model folder, as transformers saves one."""

from pathlib import Path
from typing import Any

import msgspec

from warmfront.errors import InputError
from warmfront.models.architecture import (
    ARCHITECTURES,
    DecoderConfig,
    UnsupportedFeatureError,
    config_from_json,
)
from warmfront.prompt.jsontext import decode


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except FileNotFoundError as error:
        raise InputError(
            f"{path.parent} has no {path.name}. Name a model with config.json, tokenizer.json and "
            "safetensors weights, or one GGUF file (on Hugging Face: OWNER/NAME/FILE.gguf)."
        ) from error
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"Cannot read {path}: {error}.") from error


def read_settings(path: Path, *, required: bool = False) -> dict[str, Any]:
    """The JSON object in a file. An absent file is empty, unless it is required."""
    if not required and not path.exists():
        return {}
    try:
        settings = decode(read_text(path))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}). Download it again.") from error
    if not isinstance(settings, dict):
        raise InputError(f"{path} should hold a JSON object. Download it again.")
    return settings


def read_text_settings(folder: Path) -> dict[str, Any]:
    """config.json, with the language model's settings on top where they are nested."""
    settings = read_settings(folder / "config.json", required=True)
    nested = settings.get("text_config")
    if isinstance(nested, dict):
        tied = settings.get("tie_word_embeddings") or nested.get("tie_word_embeddings")
        return settings | nested | {"tie_word_embeddings": tied}
    return settings


def parse_config(folder: Path) -> DecoderConfig:
    """Raises `UnsupportedFeatureError`."""
    try:
        return config_from_json(read_text_settings(folder))
    except (msgspec.ValidationError, TypeError) as error:
        path = folder / "config.json"
        raise InputError(f"{path} has a setting that cannot be used: {error}.") from error


def read_config(folder: Path) -> DecoderConfig:
    try:
        return parse_config(folder)
    except UnsupportedFeatureError as error:
        raise unsupported_model(folder, str(error)) from error


def unsupported_model(folder: Path, feature: str) -> InputError:
    return InputError(
        f"The model in {folder} uses {feature}. From safetensors, this engine loads plain "
        f"{', '.join(ARCHITECTURES)} and qwen3_5 models. Use --engine torch, or get a GGUF file "
        "and run: warmfront serve FILE.gguf --engine llama-cpp"
    )


def weight_files(folder: Path) -> list[Path]:
    """The safetensors files that the folder should hold."""
    index = folder / "model.safetensors.index.json"
    if not index.exists():
        return [folder / "model.safetensors"]
    try:
        shards = msgspec.convert(read_settings(index).get("weight_map"), dict[str, str])
    except msgspec.ValidationError as error:
        raise InputError(f"{index} has no usable weight_map. Download it again.") from error
    return sorted({folder / Path(name).name for name in shards.values()})
