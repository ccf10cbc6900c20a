"""Reads the usage of the Messages API."""

from warmfront.apis.fields import object_at, objects_at, text_at, token_count
from warmfront.cache.bill import STANDARD, Bill, Share
from warmfront.cache.usage import Usage
from warmfront.prompt.jsontext import Fields

_PROMPT_COUNTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
_BILLED_REFUSALS = ("bio", "frontier_llm", "reasoning_extraction")
"""In other categories, a refusal that comes before any output is free."""


def read_bill(usage: Fields) -> Bill | None:
    """`input_tokens` leaves out reads and writes."""
    get = usage.get
    counts_cache = (
        get("cache_read_input_tokens") is not None or get("cache_creation_input_tokens") is not None
    )
    if get("input_tokens") is None and not (counts_cache and "input_tokens" not in usage):
        return None
    used_tools = "server_tool_use" in usage and any(object_at(usage, "server_tool_use").values())
    splits = bool(get("cache_creation"))
    bill = Bill(_counts(usage), STANDARD, splits, used_tools, None, counts_cache or splits)
    written = get("cache_creation_input_tokens")
    if written is not None or "ephemeral_5m_input_tokens" in object_at(usage, "cache_creation"):
        return bill
    return bill._replace(counts_writes=False)


def as_charged(bill: Bill, usage: Fields, message: Fields) -> Bill:
    """Take in the calls that a message lists, and leave out the refusals that are not billed."""
    if iterations := _billed_iterations(usage, message):
        # Compaction and advisors appear only in this list, which also holds the message itself.
        calls = [Share(_counts(each), text_at(each, "model")) for each in iterations]
        bill = bill._replace(
            usage=Usage(*map(sum, zip(*(call.usage for call in calls), strict=True))),
            sums_calls=bill.sums_calls or len(calls) > 1,
            first_call=calls[0].usage,
            shares=tuple(call for call in calls if call.model),
        )
    refused = message.get("stop_reason") == "refusal" and not bill.usage.output_tokens
    if refused and object_at(message, "stop_details").get("category") not in _BILLED_REFUSALS:
        return bill._replace(free=True)
    return bill


def merge_message_delta(fields: Fields, event: Fields) -> None:
    """Its counts are cumulative, and may leave out those that have not changed."""
    for name in ("stop_reason", "stop_details"):
        fields[name] = object_at(event, "delta").get(name) or fields.get(name)
    first, delta = object_at(fields, "usage"), object_at(event, "usage")
    # Servers that imitate the API send zeros for all that they counted at the start.
    restates = any(map(delta.get, _PROMPT_COUNTS))
    stated = {k: n for k, n in delta.items() if n or (restates and n == 0 and k in _PROMPT_COUNTS)}
    fields["usage"] = merged = {**delta, **first, **stated}
    if stated.get("cache_creation_input_tokens") == 0:
        merged.pop("cache_creation", None)
    if first and delta.get("server_tool_use"):
        # The totals now cover the tools' internal calls too. The first count is the prompt's own.
        fields.setdefault("usage_at_message_start", first)


def _billed_iterations(usage: Fields, message: Fields) -> list[Fields]:
    iterations = objects_at(usage, "iterations")
    if not any(each.get("type") == "fallback_message" for each in iterations):
        return iterations
    billed = [
        object_at(block, "from").get("model")
        for block in objects_at(message, "content")
        if object_at(block, "trigger").get("category") in _BILLED_REFUSALS
    ]
    return [
        each
        for each in iterations
        if each.get("type") != "message" or each.get("output_tokens") or each.get("model") in billed
    ]


def _counts(usage: Fields) -> Usage:
    written, long = token_count(usage, "cache_creation_input_tokens"), 0
    if isinstance(split := usage.get("cache_creation"), dict):
        long = token_count(split, "ephemeral_1h_input_tokens")
        written = written or long + token_count(split, "ephemeral_5m_input_tokens")
        long = min(long, written)
    return Usage(
        token_count(usage, "input_tokens"),
        token_count(usage, "cache_read_input_tokens"),
        written - long,
        long,
        token_count(usage, "output_tokens"),
    )
