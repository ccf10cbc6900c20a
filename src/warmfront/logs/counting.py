"""Each provider's way of counting tokens, brought to one spelling.

The field names tell the way, so a model behind another provider's wire format is counted right.
"""

from warmfront.apis.gemini.request import camel_case
from warmfront.cache.usage import Usage
from warmfront.logs.values import Fields, RecordError, object_at, objects_at

MAX_TOKENS = 10**12


def count_usage(usage: Fields) -> Usage | None:
    """None if the object counts no prompt."""
    if "prompt_tokens" in usage:
        return _openai(usage, "prompt_tokens", "completion_tokens")
    if usage.get("input_tokens_details") is not None:
        return _openai(usage, "input_tokens", "output_tokens")
    if "input_tokens" in usage or "cache_read_input_tokens" in usage:
        return _anthropic(usage)
    if "inputTokens" in usage or "inputTokenCount" in usage:
        return _bedrock(usage)
    if "promptTokenCount" in usage or "totalTokenCount" in usage:
        return _gemini(usage)
    if "total_token_count" in usage:
        # The Python SDK's own dump of the same object.
        return _gemini({camel_case(name): value for name, value in usage.items()})
    if "total_input_tokens" in usage:
        return _gemini_interaction(usage)
    return None


def _anthropic(usage: Fields) -> Usage:
    """`input_tokens` leaves out reads and writes."""
    # Compaction is billed, yet appears only in this list, which also holds the message itself.
    if iterations := objects_at(usage, "iterations"):
        parts = [_anthropic({**each, "iterations": None}) for each in iterations]
        return Usage(*map(sum, zip(*parts, strict=True)))
    split = object_at(usage, "cache_creation")
    long = _count(split, "ephemeral_1h_input_tokens")
    written = _count(usage, "cache_creation_input_tokens") or long + _count(
        split, "ephemeral_5m_input_tokens"
    )
    return Usage(
        _count(usage, "input_tokens"),
        _count(usage, "cache_read_input_tokens"),
        max(written - long, 0),
        min(long, written),
        _count(usage, "output_tokens"),
    )


def _bedrock(usage: Fields) -> Usage:
    """`inputTokens` leaves out reads and writes. Nova and invocation logs say `TokenCount`."""

    def count(name: str) -> int:
        return _count(usage, f"{name}Tokens") or _count(usage, f"{name}TokenCount")

    written = count("cacheWriteInput")
    details = objects_at(usage, "cacheDetails")
    long = min(written, sum(_count(d, "inputTokens") for d in details if d.get("ttl") == "1h"))
    return Usage(count("input"), count("cacheReadInput"), written - long, long, count("output"))


def _openai(usage: Fields, prompt_name: str, output_name: str) -> Usage:
    """The prompt count includes reads and writes. Routers to other models add their own names."""
    details = object_at(usage, f"{prompt_name}_details")
    read = (
        _count(details, "cached_tokens")
        or _count(usage, "cache_read_input_tokens")
        or _count(usage, "prompt_cache_hit_tokens")
    )
    written = _count(details, "cache_write_tokens") or _count(usage, "cache_creation_input_tokens")
    long = _count(object_at(details, "cache_write_tokens_details"), "ttl_12h_tokens") or _count(
        object_at(details, "cache_creation_token_details"), "ephemeral_1h_input_tokens"
    )
    rest = max(_count(usage, prompt_name) - read, 0)
    # Some routers leave Claude's writes out of the prompt count.
    uncached = rest - written if rest >= written else rest
    long = min(long, written)
    return Usage(uncached, read, written - long, long, _count(usage, output_name))


def _gemini(usage: Fields) -> Usage:
    """The prompt count includes reads. Thoughts are billed as output, tool results as input."""
    if usage.get("promptTokenCount") is None:
        # Creating an explicit cache gives only the size of what it holds.
        return Usage(short_write_tokens=_count(usage, "totalTokenCount"))
    read = _count(usage, "cachedContentTokenCount")
    uncached = max(_count(usage, "promptTokenCount") - read, 0)
    return Usage(
        uncached_tokens=uncached + _count(usage, "toolUsePromptTokenCount"),
        read_tokens=read,
        output_tokens=_count(usage, "candidatesTokenCount") + _count(usage, "thoughtsTokenCount"),
    )


def _gemini_interaction(usage: Fields) -> Usage:
    read = _count(usage, "total_cached_tokens")
    uncached = max(_count(usage, "total_input_tokens") - read, 0)
    return Usage(
        uncached_tokens=uncached + _count(usage, "total_tool_use_tokens"),
        read_tokens=read,
        output_tokens=_count(usage, "total_output_tokens") + _count(usage, "total_thought_tokens"),
    )


def _count(fields: Fields, name: str) -> int:
    value = fields.get(name)
    if type(value) is int and 0 <= value <= MAX_TOKENS:
        return value
    if value is None:
        return 0
    # Exports from databases and data frames write 12.0 or "12".
    if isinstance(value, str) and value.isascii() and value.isdigit() and len(value) <= 12:
        return int(value)
    if isinstance(value, float) and value.is_integer() and 0 <= value <= MAX_TOKENS:
        return int(value)
    raise RecordError(f"usage.{name} is {value!r:.40}, which is no count of tokens")
