"""Find a model by name, and read all that the server needs to talk to it."""

import math
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from warmfront.errors import InputError
from warmfront.models.folder import (
    read_settings,
    read_text,
    read_text_settings,
    weight_files,
)
from warmfront.models.gguf_file import architecture_in, gguf_parts, read_gguf
from warmfront.models.gguf_tokenizer import adds_bos, tokenizer_json, unknown_split
from warmfront.models.model import Model
from warmfront.models.outline import Outline, outline_of, outline_of_gguf
from warmfront.models.tokenizer import load_tokenizer
from warmfront.models.user_cache import digest_of, file_digest

_SETTINGS_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
    "model.safetensors.index.json",
]
_TEMPLATE_TOKENS = {
    "bos_token": "bos",
    "eos_token": "eos",
    "pad_token": "padding",
    "unk_token": "unknown",
}
# Each setting of generation_config.json, and its name among GGUF's `general.sampling` fields.
_SAMPLING = {
    "temperature": "temp",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
# A GGUF file often declares one stop token where the model's generation settings had several.
_TURN_ENDS = {
    *("<|im_end|>", "<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>"),
    *("<end_of_turn>", "<turn|>", "<|return|>", "<|call|>", "<|end|>"),
}


def load_model(name: str, before_download: Callable[[Outline], object] = lambda _: None) -> Model:
    """A local folder or GGUF file, or OWNER/NAME, OWNER/NAME:QUANT or OWNER/NAME/FILE.gguf.

    `before_download` may refuse a model on Hugging Face.
    """
    path = Path(name).expanduser()
    if name and path.exists():
        path = path.absolute()
        return _from_local_folder(path) if path.is_dir() else _from_gguf(path)
    parts = name.split("/", 2)
    is_gguf = name.lower().endswith(".gguf")
    if name.startswith(("/", ".", "~")) or len(parts) != (3 if is_gguf else 2):
        raise InputError(
            f"There is no file or folder {name!r}. A model on Hugging Face is named OWNER/NAME, "
            "OWNER/NAME:QUANT or OWNER/NAME/FILE.gguf."
        )
    from warmfront.models import hub  # Slow to import, and local models do without it.

    repository, colon, quantisation = "/".join(parts[:2]).partition(":")
    if not is_gguf and not colon:

        def needed(folder: Path) -> list[Path]:
            before_download(outline_of(folder))
            _chat_template(folder)
            return [folder / "tokenizer.json", *weight_files(folder)]

        return _from_folder(name, hub.download(name, _SETTINGS_FILES, needed))
    file = parts[2] if is_gguf else hub.gguf_with(repository, quantisation)

    def check_file() -> None:
        before_download(outline_of_gguf(architecture_in(hub.start_of(repository, file))))

    folder = hub.download(repository, [file], lambda folder: gguf_parts(folder / file), check_file)
    return _from_gguf(folder / file)


def _from_local_folder(folder: Path) -> Model:
    files = sorted(path.name for path in folder.glob("*.gguf"))
    if files and not (folder / "config.json").exists():
        raise InputError(f"Name one of the GGUF files in {folder}: {', '.join(files)}.")
    return _from_folder(folder.resolve().name, folder)


def _from_folder(name: str, folder: Path) -> Model:
    config = outline_of(folder).config
    settings = read_text_settings(folder)
    template = _chat_template(folder)
    tokenizer_text = read_text(folder / "tokenizer.json")
    tokenizer = _parse_tokenizer(tokenizer_text, folder / "tokenizer.json")
    template_tokens = _template_tokens(folder)
    generation = read_settings(folder / "generation_config.json")
    stops = _token_ids(
        settings.get("eos_token_id"),
        generation.get("eos_token_id"),
        tokenizer.token_to_id(template_tokens.get("eos_token", "")),
    )
    digest = digest_of(settings, tokenizer_text, template, template_tokens, sorted(stops))
    return Model(
        name=name,
        architecture=config.model_type if config else str(settings.get("model_type")),
        path=folder,
        context_tokens=_context_tokens(settings, folder),
        tokenizer_json=tokenizer_text,
        chat_template=template,
        template_tokens=template_tokens,
        stop_token_ids=stops,
        fingerprint=digest_of(digest, _weights_digest(weight_files(folder))),
        sampling=_sampling(generation),
    )


def _context_tokens(settings: Mapping[str, Any], folder: Path) -> int:
    # Gemma 3's checkpoints leave out every setting that has its default.
    default = 131_072 if settings.get("model_type") == "gemma3_text" else None
    tokens = settings.get("max_position_embeddings") or settings.get("n_positions") or default
    if not isinstance(tokens, int) or tokens <= 0:
        raise InputError(f"{folder / 'config.json'} has no usable max_position_embeddings.")
    return tokens


def _chat_template(folder: Path) -> str:
    if (path := folder / "chat_template.jinja").exists():
        return read_text(path)
    template = read_settings(folder / "tokenizer_config.json").get("chat_template")
    template = template or read_settings(folder / "chat_template.json").get("chat_template")
    if isinstance(template, list):
        named = {each.get("name"): each.get("template") for each in template if type(each) is dict}
        template = named.get("default")
    return _require_template(template, folder)


def _require_template(template: object, path: Path) -> str:
    if not isinstance(template, str) or not template:
        raise InputError(f"{path} has no chat template. Choose the model's Instruct or Chat form.")
    return template


def _template_tokens(folder: Path) -> dict[str, str]:
    settings = read_settings(folder / "special_tokens_map.json")
    settings |= read_settings(folder / "tokenizer_config.json")
    tokens = {
        key: value.get("content") if isinstance(value, dict) else value
        for key, value in settings.items()
        if key.endswith("_token")
    }
    return {key: token for key, token in tokens.items() if isinstance(token, str)}


def _from_gguf(path: Path) -> Model:
    metadata = read_gguf(path).metadata
    try:
        architecture = metadata["general.architecture"]
        tokenizer_text = tokenizer_json(metadata)
        _parse_tokenizer(tokenizer_text, path)
        return Model(
            name=path.stem,
            architecture=architecture,
            path=path,
            context_tokens=int(metadata[f"{architecture}.context_length"]),
            tokenizer_json=tokenizer_text,
            chat_template=_require_template(metadata.get("tokenizer.chat_template"), path),
            template_tokens={
                name: metadata["tokenizer.ggml.tokens"][token_id]
                for name, role in _TEMPLATE_TOKENS.items()
                for token_id in _token_ids(metadata.get(f"tokenizer.ggml.{role}_token_id"))
            },
            adds_bos=adds_bos(metadata),
            unknown_split=unknown_split(metadata),
            stop_token_ids=_gguf_stop_ids(metadata),
            fingerprint=digest_of(tokenizer_text, _weights_digest(gguf_parts(path))),
            sampling=_sampling(
                {name: metadata.get(f"general.sampling.{key}") for name, key in _SAMPLING.items()}
            ),
        )
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"{path} is not a whole chat model: its metadata fails at {error}. If the model is "
            "split, name its first part."
        ) from error


def _sampling(settings: Mapping[str, Any]) -> dict[str, float]:
    stated = {
        name: settings[name] for name in _SAMPLING if type(settings.get(name)) in (int, float)
    }
    return {name: value for name, value in stated.items() if 0 <= value < math.inf}


def _gguf_stop_ids(metadata: Mapping[str, Any]) -> frozenset[int]:
    ends = {token: at for at, token in enumerate(metadata["tokenizer.ggml.tokens"])}
    # In gpt-oss, <|end|> closes the reasoning, and the answer follows.
    names = _TURN_ENDS - {"<|end|>"} if "<|return|>" in ends else _TURN_ENDS
    declared = (metadata.get(f"tokenizer.ggml.{role}_token_id") for role in ("eos", "eot", "eom"))
    return _token_ids(*declared, *map(ends.get, names))


def _token_ids(*settings: object) -> frozenset[int]:
    """The ids among settings that may each be an id, a list of ids, or absent."""
    lists = (each if isinstance(each, list) else [each] for each in settings)
    return frozenset(each for ids in lists for each in ids if isinstance(each, int) and each >= 0)


def _parse_tokenizer(text: str, source: Path) -> Any:
    try:
        return load_tokenizer(text)
    except Exception as error:  # The library raises nothing narrower.
        raise InputError(f"The tokenizer in {source} cannot be used: {error}.") from error


def _weights_digest(paths: Iterable[Path]) -> list[str]:
    digests = []
    for path in paths:
        try:
            path.open("rb").close()
        except OSError as error:
            raise InputError(
                f"Cannot read {path}: {error.strerror}. The weights must be safetensors or GGUF "
                "files, all of them downloaded."
            ) from error
        digests.append(file_digest(path))
    return digests
