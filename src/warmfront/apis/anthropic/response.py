"""The answers, streams and errors of the Messages API."""

from typing import Any

from warmfront.apis.answer import (
    Answer,
    BlockStart,
    BlockStop,
    Delta,
    Failed,
    Finished,
    Started,
    Update,
)
from warmfront.apis.errors import ApiError
from warmfront.apis.fields import object_at, objects_at, token_count
from warmfront.apis.frames import sse
from warmfront.cache.bill import Bill
from warmfront.cache.usage import Usage
from warmfront.prompt.jsontext import Fields, decode

SIGNATURE = "d2FybWZyb250"
"""Never checked. Without one, agent frameworks drop a thought from the history they send back."""

_DELTAS = {
    "text": ("text_delta", "text"),
    "thinking": ("thinking_delta", "thinking"),
    "tool_use": ("input_json_delta", "partial_json"),
}


def read_bill(usage: Fields) -> Bill | None:
    """`input_tokens` leaves out reads and writes."""
    if "input_tokens" not in usage and "cache_read_input_tokens" not in usage:
        return None
    # Compaction is billed, yet appears only in this list, which also holds the message itself.
    calls = [_counts(each) for each in objects_at(usage, "iterations")]
    return Bill(
        Usage(*map(sum, zip(*calls, strict=True))) if calls else _counts(usage),
        splits_lifetimes=bool(usage.get("cache_creation")),
        sums_calls=len(calls) > 1 or any(object_at(usage, "server_tool_use").values()),
        first_call=next(iter(calls), None),
    )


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


def error_body(error: ApiError) -> Fields:
    """OpenAI's clients read this shape too."""
    described: Fields = {"type": error.type, "message": str(error)}
    if error.code:
        described["details"] = {"error_code": error.code}
    return {"type": "error", "error": described}


def content(answer: Answer) -> list[Fields]:
    """An answer's blocks, as a client would send them back."""
    return [_content_block(start, "".join(pieces)) for start, pieces in answer.blocks]


def whole(answer: Answer) -> Fields:
    return {
        "id": answer.id,
        "type": "message",
        "role": "assistant",
        "model": answer.model,
        "content": content(answer),
        **_stop(answer),
        "usage": _usage(answer.usage),
        "diagnostics": answer.diagnostics,
    }


def stream(answer: Answer, update: Update) -> bytes:
    index = len(answer.blocks) - 1
    match update:
        case Started():
            return _event("message_start", message=whole(answer))
        case BlockStart():
            block = _content_block(update, "")
            return _event("content_block_start", index=index, content_block=block)
        case Delta(text):
            kind, name = _DELTAS[answer.blocks[-1][0].kind]
            return _event("content_block_delta", index=index, delta={"type": kind, name: text})
        case BlockStop() if answer.blocks[-1][0].kind == "thinking":
            signed = {"type": "signature_delta", "signature": SIGNATURE}
            last = _event("content_block_delta", index=index, delta=signed)
            return last + _event("content_block_stop", index=index)
        case BlockStop():
            return _event("content_block_stop", index=index)
        case Finished():
            delta = _event("message_delta", delta=_stop(answer), usage=_usage(answer.usage))
            return delta + _event("message_stop")
        case Failed():
            return _event("error", **error_body(ApiError(500, "The reply broke off.")))


def _stop(answer: Answer) -> dict[str, str | None]:
    reason, sequence = answer.stop or (None, None)
    return {"stop_reason": reason, "stop_sequence": sequence}


def _usage(usage: Usage) -> Fields:
    return {
        "input_tokens": usage.uncached_tokens,
        "cache_creation_input_tokens": usage.written_tokens,
        "cache_read_input_tokens": usage.read_tokens,
        "cache_creation": {
            "ephemeral_5m_input_tokens": usage.short_write_tokens,
            "ephemeral_1h_input_tokens": usage.long_write_tokens,
        },
        "output_tokens": usage.output_tokens,
    }


def _content_block(start: BlockStart, text: str) -> Fields:
    if start.kind == "text":
        return {"type": "text", "text": text}
    if start.kind == "thinking":
        return {"type": "thinking", "thinking": text, "signature": SIGNATURE}
    try:
        arguments = decode(text)
    except (ValueError, RecursionError):
        arguments = {}  # The call has not begun, or `max_tokens` cut it short.
    return {"type": "tool_use", "id": start.call_id, "name": start.tool_name, "input": arguments}


def _event(name: str, **fields: Any) -> bytes:
    return sse({"type": name, **fields}, name)
