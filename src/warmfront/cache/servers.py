"""The servers on which people run open models themselves, and what each needs to be told."""

from typing import NamedTuple

LLAMA_CPP, VLLM, SGLANG, OLLAMA, LM_STUDIO = "llama.cpp", "vllm", "sglang", "ollama", "lmstudio"
SELF_HOSTED = "self-hosted"
"""Any of them, where nothing says which."""


class Server(NamedTuple):
    title: str
    counts_advice: str
    """How to get a count of cached tokens from it."""
    room_advice: str
    """How to make it keep more."""


SERVERS = {
    VLLM: Server(
        "vLLM", "start vLLM with --enable-prompt-tokens-details", "raise --gpu-memory-utilization"
    ),
    SGLANG: Server(
        "SGLang", "start SGLang with --enable-cache-report", "raise --mem-fraction-static"
    ),
    LLAMA_CPP: Server(
        "llama-server", "keep the response's `timings`, or upgrade it", "raise --cache-ram"
    ),
    OLLAMA: Server(
        "Ollama",
        "upgrade Ollama, whose older releases give none",
        "raise OLLAMA_NUM_PARALLEL and OLLAMA_KEEP_ALIVE",
    ),
    LM_STUDIO: Server(
        "LM Studio", "LM Studio's Chat Completions API has no such count", "keep the model loaded"
    ),
    SELF_HOSTED: Server(
        "The server",
        "start vLLM with --enable-prompt-tokens-details, or SGLang with --enable-cache-report",
        "give its KV cache more memory",
    ),
}
_SPELLINGS = {
    **{name: name for name in SERVERS},
    **dict.fromkeys(("llama-server", "llamacpp", "llama-cpp", "llama_cpp", "llamafile"), LLAMA_CPP),
    **dict.fromkeys(("lm_studio", "lm-studio", "lm studio"), LM_STUDIO),
    "ollama_chat": OLLAMA,
    "hosted_vllm": VLLM,
}


def named_server(name: str) -> str:
    """The server that a log means by a provider's name. Empty for any other provider."""
    return _SPELLINGS.get(name, "")
