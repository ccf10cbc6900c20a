"""Reads the usage of the Messages API."""

from warmfront.apis.fields import object_at, objects_at, token_count
from warmfront.cache.bill import STANDARD, Bill
from warmfront.cache.usage import Usage
from warmfront.prompt.jsontext import Fields


def read_bill(usage: Fields) -> Bill | None:
    """`input_tokens` leaves out reads and writes."""
    if "input_tokens" not in usage and "cache_read_input_tokens" not in usage:
        return None
    splits = bool(usage.get("cache_creation"))
    used_tools = "server_tool_use" in usage and any(object_at(usage, "server_tool_use").values())
    if "iterations" not in usage or not (iterations := objects_at(usage, "iterations")):
        return Bill(_counts(usage), STANDARD, splits, used_tools)
    # Compaction is billed, yet appears only in this list, which also holds the message itself.
    calls = list(map(_counts, iterations))
    total = Usage(*map(sum, zip(*calls, strict=True)))
    return Bill(total, STANDARD, splits, used_tools or len(calls) > 1, calls[0])


def merge_message_delta(fields: Fields, event: Fields) -> None:
    """Its counts are cumulative, and may leave out those that have not changed."""
    reason = object_at(event, "delta").get("stop_reason")
    fields["stop_reason"] = reason or fields.get("stop_reason")
    first, delta = object_at(fields, "usage"), object_at(event, "usage")
    # Servers that imitate the API send zeros here for what they counted at the start.
    fields["usage"] = {**delta, **first, **{name: n for name, n in delta.items() if n}}
    if first and delta.get("server_tool_use"):
        # The totals now cover the tools' internal calls too. The first count is the prompt's own.
        fields.setdefault("usage_at_message_start", first)


def _counts(usage: Fields) -> Usage:
    split = object_at(usage, "cache_creation")
    long = token_count(split, "ephemeral_1h_input_tokens")
    written = token_count(usage, "cache_creation_input_tokens")
    written = written or long + token_count(split, "ephemeral_5m_input_tokens")
    return Usage(
        token_count(usage, "input_tokens"),
        token_count(usage, "cache_read_input_tokens"),
        max(written - long, 0),
        min(long, written),
        token_count(usage, "output_tokens"),
    )
