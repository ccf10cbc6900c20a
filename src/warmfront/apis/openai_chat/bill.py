"""Reads the usage of Chat Completions."""

from warmfront.apis.fields import object_at, token_count
from warmfront.cache.bill import Bill
from warmfront.cache.usage import Usage
from warmfront.prompt.jsontext import Fields


def read_bill(usage: Fields) -> Bill | None:
    if "prompt_tokens" not in usage:
        return None
    counts = count_usage(usage, "prompt_tokens", "completion_tokens")
    return Bill(counts, splits_lifetimes=bool(usage.get("cache_creation")))


def count_usage(usage: Fields, prompt_name: str, output_name: str) -> Usage:
    """The prompt count includes reads and writes. Routers to other models add their own names."""
    details = object_at(usage, f"{prompt_name}_details")
    read = (
        token_count(details, "cached_tokens")
        or token_count(usage, "cache_read_input_tokens")
        or token_count(usage, "prompt_cache_hit_tokens")
    )
    written = token_count(details, "cache_write_tokens") or token_count(
        usage, "cache_creation_input_tokens"
    )
    long = token_count(
        object_at(details, "cache_write_tokens_details"), "ttl_12h_tokens"
    ) or token_count(
        object_at(details, "cache_creation_token_details"), "ephemeral_1h_input_tokens"
    )
    rest = max(token_count(usage, prompt_name) - read, 0)
    # Some routers leave Claude's writes out of the prompt count.
    uncached = rest - written if rest >= written else rest
    long = min(long, written)
    return Usage(uncached, read, written - long, long, token_count(usage, output_name))
