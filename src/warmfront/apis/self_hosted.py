"""Tells a self-hosted server by its response or its address, and reads its own counts."""

import re
from functools import lru_cache

from warmfront.apis.fields import object_at, text_at, token_count
from warmfront.apis.parts import first_object
from warmfront.cache.bill import Bill
from warmfront.cache.sellers import is_sellers_url
from warmfront.cache.servers import LLAMA_CPP, LM_STUDIO, OLLAMA, SELF_HOSTED, SGLANG, VLLM
from warmfront.cache.usage import Usage
from warmfront.prompt.jsontext import Fields

SIGNS = frozenset(
    (
        "system_fingerprint",
        "timings",
        "prompt_eval_count",
        "prompt_eval_cached_count",
        "prompt_eval_duration",
        "eval_count",
        "prompt_logprobs",
        "choices",
    )
)
"""The fields of a response that this module reads."""
_LLAMA_BUILD = re.compile(r"b\d+-\w+")
_PRIVATE_HOST = re.compile(
    r"https?://(?:localhost|\[::1\]|(?:127|10|0|192\.168|172\.(?:1[6-9]|2\d|3[01]))(?:\.\d+)+"
    r"|[\w-]+|[\w.-]+\.(?:local|internal|lan|svc))(?::(\d+))?/"
)
_USUAL_PORTS = {"11434": OLLAMA, "1234": LM_STUDIO, "30000": SGLANG}
_OPEN_MODEL = re.compile(
    r"llama|qwen|qwq|mi[sx]tral|devstral|gemma|deepseek|phi-?\d|smollm|gpt-oss|glm|kimi|granite"
    r"|nemotron|olmo|minimax|\.gguf",
    re.IGNORECASE,
)
_CLOSED_MODEL = re.compile(r"claude|gemini|gpt-\d|^o\d")


def signed_by(fields: Fields) -> str:
    """The server whose own fields a response has. Empty if it has none."""
    fingerprint = text_at(fields, "system_fingerprint")
    if fingerprint == "fp_ollama" or "prompt_eval_count" in fields:
        return OLLAMA
    if "prompt_n" in object_at(fields, "timings") or _LLAMA_BUILD.fullmatch(fingerprint):
        return LLAMA_CPP
    if fingerprint.startswith("vllm-") or "prompt_logprobs" in fields:
        return VLLM
    if "matched_stop" in first_object(fields.get("choices")):
        return SGLANG
    return LM_STUDIO if fingerprint and fingerprint == fields.get("model") else ""


def with_own_counts(bill: Bill | None, fields: Fields) -> Bill | None:
    """llama-server gives `timings` even in a stream that did not ask for usage."""
    timings = object_at(fields, "timings")
    if timings.get("cache_n") is not None and timings.get("prompt_n") is not None:
        computed, read = token_count(timings, "prompt_n"), token_count(timings, "cache_n")
        usage = Usage(computed, read, output_tokens=token_count(timings, "predicted_n"))
        return Bill(usage, prefill_s=_seconds(timings.get("prompt_ms"), 1e3))
    if fields.get("prompt_eval_count") is None:
        return bill
    read = token_count(fields, "prompt_eval_cached_count")
    computed = max(token_count(fields, "prompt_eval_count") - read, 0)
    return Bill(
        Usage(computed, read, output_tokens=token_count(fields, "eval_count")),
        counts_cache=fields.get("prompt_eval_cached_count") is not None,
        prefill_s=_seconds(fields.get("prompt_eval_duration"), 1e9),
    )


@lru_cache(maxsize=1024)
def server_of(signed: str, url: str, model: str, *, counts_writes: bool) -> str:
    """Which self-hosted server answered. Empty if a provider did, or warmfront's own server.

    Those two count writes, and some providers run vLLM and pass its fields on.
    """
    if signed:
        return "" if url and is_sellers_url(url) else signed
    private = _PRIVATE_HOST.match(url)
    if not private or counts_writes or _CLOSED_MODEL.search(model):
        return ""
    if model.endswith(".gguf"):
        return LLAMA_CPP
    return _USUAL_PORTS.get(private[1], SELF_HOSTED if _OPEN_MODEL.search(model) else "")


def _seconds(value: object, per_second: float) -> float | None:
    return value / per_second if isinstance(value, int | float) and 0 <= value < 1e15 else None
