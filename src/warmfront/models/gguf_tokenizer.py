"""Rebuild a tokenizer, in the format of the `tokenizers` library, from GGUF metadata.

GGUF stores the vocabulary, but only a name for the way text is split into words. A wrong split
gives plausible tokens and a worse model, so a file with an unknown name is left to llama.cpp.
"""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from gguf import TokenType

from warmfront.errors import InputError

_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = rf"{_SUFFIX}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_SPACES}"
_QWEN2 = rf"{_SUFFIX}|{_LEAD}\p{{L}}+|\p{{N}}|{_SIGNS}[\r\n]*|{_SPACES}"
_QWEN35 = (
    rf"{_SUFFIX}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
)
_TEKKEN = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}|{_SIGNS}[\r\n/]*|{_SPACES}"
_GPT4O = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+{_SUFFIX}?|{_LEAD}{_UPPER}+{_LOWER}*{_SUFFIX}?"
    rf"|\p{{N}}{{1,3}}|{_SIGNS}[\r\n/]*|{_SPACES}"
)
# Digits go in threes, counted from the right.
_TEKKEN_THREES = _TEKKEN.replace(r"|\p{N}|", r"|\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}|")
_DEEPSEEK3 = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
    rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
)
_NO_HAN_UPPER, _NO_HAN_LOWER = (rf"(?:(?!\p{{Han}}){each})" for each in (_UPPER, _LOWER))
_KIMI = (
    rf"\p{{Han}}+|{_LEAD}{_NO_HAN_UPPER}*{_NO_HAN_LOWER}+{_SUFFIX}?"
    rf"|{_LEAD}{_NO_HAN_UPPER}+{_NO_HAN_LOWER}*{_SUFFIX}?|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_SPACES}"
)


class _WordSplit(NamedTuple):
    patterns: tuple[str, ...]
    whole_words: bool = False
    """A word that is in the vocabulary is one token, whatever the merges would make of it."""


_WORD_SPLITS = {
    name: split
    for names, split in [
        ("gpt-2 phi-2 mpt olmo exaone4", _WordSplit((_GPT2,))),
        ("smollm starcoder refact command-r exaone", _WordSplit((r"\p{N}", _GPT2))),
        ("llama3 llama-v3 llama-bpe falcon3 glm4 glm5", _WordSplit((_LLAMA3,), whole_words=True)),
        ("falcon-h1 lfm2", _WordSplit((_LLAMA3,), whole_words=True)),
        ("dbrx smaug-bpe chatglm-bpe", _WordSplit((_LLAMA3,))),
        ("qwen2 deepseek-r1-qwen stablelm2 hunyuan", _WordSplit((_QWEN2,))),
        ("qwen35", _WordSplit((_QWEN35,))),
        ("tekken pixtral", _WordSplit((_TEKKEN,), whole_words=True)),
        ("tekken-num3", _WordSplit((_TEKKEN_THREES,), whole_words=True)),
        ("deepseek-v3 joyai-llm hunyuan-dense", _WordSplit(_DEEPSEEK3)),
        ("kimi-k2", _WordSplit((_KIMI,))),
        ("gpt-4o llama4 minimax-m2", _WordSplit((_GPT4O,))),
    ]
    for name in names.split()
}
# With these, llama.cpp starts a prompt with BOS unless the file says otherwise.
_BOS_BY_DEFAULT = {*("llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1", "lfm2", "pixtral")}
_BOS_BY_DEFAULT |= {"tekken", "tekken-num3"}
_BYTE_LEVEL = {
    "type": "ByteLevel",
    "add_prefix_space": False,
    "trim_offsets": False,
    "use_regex": False,
}
_SPACE_MARK = "\u2581"


def tokenizer_json(metadata: Mapping[str, Any]) -> str:
    """The tokenizer that a GGUF file's `tokenizer.ggml.*` fields describe."""
    fields = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    family = fields.get("model")
    if family not in ("gpt2", "llama", "gemma4"):
        raise InputError(
            f"This GGUF file's kind of tokenizer, {family!r}, is not supported. Choose a model "
            "with a BPE or SentencePiece tokenizer."
        )
    vocabulary: dict[str, int] = {}
    for token_id, token in enumerate(fields["tokens"]):
        vocabulary.setdefault(token, token_id)
    pipeline = (
        _byte_level(fields, vocabulary) if family == "gpt2" else _sentence_piece(fields, vocabulary)
    )
    pipeline["model"] |= {"type": "BPE", "vocab": vocabulary}
    added = [
        {"id": token_id, "content": token, "special": kind != TokenType.USER_DEFINED}
        | dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        for token, token_id in vocabulary.items()
        if (kind := fields["token_type"][token_id])
        in (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)
    ]
    # The model's fingerprint digests this text, so its spelling must stay as it is.
    return json.dumps({"version": "1.0", "added_tokens": added, **pipeline}, ensure_ascii=False)


def unknown_split(metadata: Mapping[str, Any]) -> str | None:
    """The name of the file's pre-tokenizer, if `tokenizer_json` lacks its rule."""
    name = str(metadata.get("tokenizer.ggml.pre", "unnamed"))
    is_byte_level = metadata.get("tokenizer.ggml.model") == "gpt2"
    return name if is_byte_level and name not in _WORD_SPLITS else None


def adds_bos(metadata: Mapping[str, Any]) -> bool:
    family, split = (metadata.get(f"tokenizer.ggml.{name}") for name in ("model", "pre"))
    usual = family in ("llama", "gemma4") or split in _BOS_BY_DEFAULT
    return bool(metadata.get("tokenizer.ggml.add_bos_token", usual))


def _byte_level(fields: Mapping[str, Any], vocabulary: Mapping[str, int]) -> dict[str, Any]:
    # Without a rule, it still tells the tokens' bytes.
    split = _WORD_SPLITS.get(fields.get("pre", ""), _WordSplit(()))
    if fields.get("pre") == "kimi-k2" and "merges" not in fields:
        merges = _merges_by_score(vocabulary, [-at for at in range(len(fields["tokens"]))])
    else:
        merges = _stored_merges(fields)
    steps = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in split.patterns
    ]
    return {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*steps, _BYTE_LEVEL]},
        "decoder": _BYTE_LEVEL,
        "model": {"merges": merges, "ignore_merges": split.whole_words},
    }


def _sentence_piece(fields: Mapping[str, Any], vocabulary: Mapping[str, int]) -> dict[str, Any]:
    normalizers = [{"type": "Replace", "pattern": {"String": " "}, "content": _SPACE_MARK}]
    decoders: list[dict[str, Any]] = [
        {"type": "Replace", "pattern": {"String": _SPACE_MARK}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if fields.get("add_space_prefix", fields["model"] == "llama"):
        normalizers.insert(0, {"type": "Prepend", "prepend": _SPACE_MARK})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    if fields["model"] == "llama":
        merges = _merges_by_score(vocabulary, fields["scores"])
    else:
        merges = _stored_merges(fields)
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {"merges": merges, "byte_fallback": True},
    }


def _stored_merges(fields: Mapping[str, Any]) -> list[tuple[str, str]]:
    # The first half of a pair may itself begin with a space.
    cuts = ((merge, merge.find(" ", 1)) for merge in fields["merges"])
    return [(merge[:cut], merge[cut + 1 :]) for merge, cut in cuts]


def _merges_by_score(vocabulary: Mapping[str, int], scores: list[float]) -> list[tuple[str, str]]:
    """SentencePiece joins whichever two neighbours make the token with the highest score."""
    return [
        (token[:cut], token[cut:])
        for token in sorted(vocabulary, key=lambda token: -scores[vocabulary[token]])
        for cut in range(len(token) - 1, 0, -1)
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]
