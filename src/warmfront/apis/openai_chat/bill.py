"""Reads the usage of Chat Completions."""

from warmfront.apis.fields import first_count, object_at, token_count
from warmfront.cache.bill import Bill, Share
from warmfront.cache.usage import Usage
from warmfront.prompt.jsontext import Fields

_READS = ("cached_tokens", "cache_read_input_tokens", "prompt_cache_hit_tokens")
_WRITES = ("cache_write_tokens", "cache_creation_input_tokens", "cache_creation_tokens")


def read_bill(usage: Fields) -> Bill | None:
    if usage.get("prompt_tokens") is None:
        return None
    return inclusive_bill(usage, "prompt_tokens", "completion_tokens")


def inclusive_bill(usage: Fields, prompt_name: str, output_name: str) -> Bill:
    """The prompt count includes reads and writes. Other makers and routers add their own names."""
    details = object_at(usage, f"{prompt_name}_details")
    read, written = _either(details, usage, _READS), _either(details, usage, _WRITES)
    split = details.get("cache_creation_token_details") or usage.get("cache_creation")
    long = token_count(object_at(details, "cache_write_tokens_details"), "ttl_12h_tokens")
    if isinstance(split, dict):
        long = token_count(split, "ephemeral_1h_input_tokens")
    prompt, output = token_count(usage, prompt_name), token_count(usage, output_name)
    generated = object_at(usage, f"{output_name}_details")
    reasoning = token_count(generated, "reasoning_tokens")
    if reasoning and prompt + output + reasoning == token_count(usage, "total_tokens"):
        output += reasoning
    counts = split_prompt(prompt, read or 0, written or 0, long, output)
    heard, spoken = token_count(details, "audio_tokens"), token_count(generated, "audio_tokens")
    reheard = token_count(object_at(details, "cached_tokens_details"), "audio_tokens")
    audio = Usage(max(heard - reheard, 0), reheard, output_tokens=spoken)
    return Bill(
        counts,
        splits_lifetimes=bool(split),
        counts_cache=read is not None or written is not None,
        shares=(Share(audio, modality="audio"),) if heard or spoken else (),
        counts_writes=written is not None,
    )


def split_prompt(prompt: int, read: int, written: int, long: int, output: int) -> Usage:
    """Some writers leave Claude's writes, or its reads too, out of the prompt count."""
    rest = prompt - read if prompt >= read else prompt
    uncached = rest - written if prompt >= read + written else rest
    long = min(long, written)
    return Usage(uncached, read, written - long, long, output)


def _either(details: Fields, usage: Fields, names: tuple[str, ...]) -> int | None:
    inner = first_count(details, *names)
    outer = None if inner else first_count(usage, *names)
    return inner if outer is None else outer
