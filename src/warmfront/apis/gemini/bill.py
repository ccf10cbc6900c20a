"""Reads the usage of Gemini."""

from warmfront.apis.fields import first_count, objects_at, text_at, token_count
from warmfront.apis.gemini.request import camel_case
from warmfront.cache.bill import Bill, Share
from warmfront.cache.usage import Usage
from warmfront.prompt.jsontext import Fields


def read_bill(usage: Fields) -> Bill | None:
    if "total_token_count" in usage:
        # The Python SDK's own dump of the same object.
        usage = {camel_case(name): value for name, value in usage.items()}
    if usage.get("promptTokenCount") is not None or usage.get("totalTokenCount") is not None:
        return Bill(_generated(usage), shares=_media(usage))
    return None if usage.get("total_input_tokens") is None else Bill(_interaction(usage))


def _media(usage: Fields) -> tuple[Share, ...]:
    counts: dict[str, list[int]] = {}
    for at, name in enumerate(("prompt", "cache", "candidates")):
        for each in objects_at(usage, f"{name}TokensDetails"):
            if (modality := text_at(each, "modality").lower()) != "text":
                tokens = first_count(each, "tokenCount", "token_count") or 0
                counts.setdefault(modality, [0, 0, 0])[at] += tokens
    return tuple(
        Share(Usage(max(prompt - read, 0), read, output_tokens=output), modality=modality)
        for modality, (prompt, read, output) in counts.items()
    )


def _generated(usage: Fields) -> Usage:
    """The prompt count includes reads. Thoughts are billed as output, tool results as input."""
    if usage.get("promptTokenCount") is None:
        # Creating an explicit cache gives only the size of what it holds.
        return Usage(short_write_tokens=token_count(usage, "totalTokenCount"))
    read = token_count(usage, "cachedContentTokenCount")
    uncached = max(token_count(usage, "promptTokenCount") - read, 0)
    return Usage(
        uncached_tokens=uncached + token_count(usage, "toolUsePromptTokenCount"),
        read_tokens=read,
        output_tokens=token_count(usage, "candidatesTokenCount")
        + token_count(usage, "thoughtsTokenCount"),
    )


def _interaction(usage: Fields) -> Usage:
    read = token_count(usage, "total_cached_tokens")
    uncached = max(token_count(usage, "total_input_tokens") - read, 0)
    return Usage(
        uncached_tokens=uncached + token_count(usage, "total_tool_use_tokens"),
        read_tokens=read,
        output_tokens=token_count(usage, "total_output_tokens")
        + token_count(usage, "total_thought_tokens"),
    )
