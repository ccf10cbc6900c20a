"""The answers, streams and errors of Chat Completions."""

from typing import Any

from warmfront.apis.answer import (
    Answer,
    BlockStart,
    Delta,
    Failed,
    Finished,
    Started,
    Update,
)
from warmfront.apis.errors import ApiError
from warmfront.apis.fields import object_at, token_count
from warmfront.apis.frames import sse
from warmfront.cache.bill import Bill
from warmfront.cache.usage import Usage
from warmfront.prompt.jsontext import Fields

_FINISH_REASONS = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "max_tokens": "length",
    "tool_use": "tool_calls",
}
_TEXT_FIELDS = {"text": "content", "thinking": "reasoning_content"}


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


def cache_details(usage: Usage) -> Fields:
    details: Fields = {
        "cached_tokens": usage.read_tokens,
        "cache_write_tokens": usage.written_tokens,
    }
    if usage.long_write_tokens:
        details["cache_write_tokens_details"] = {
            "ttl_30m_tokens": usage.short_write_tokens,
            "ttl_12h_tokens": usage.long_write_tokens,
        }
    return details


def error_body(error: ApiError) -> Fields:
    return {"error": {"message": str(error), "type": error.type, "param": None, "code": error.code}}


def whole(answer: Answer) -> Fields:
    message: Fields = {"role": "assistant", "content": None, "refusal": None}
    for start, pieces in answer.blocks:
        text = "".join(pieces)
        if start.kind == "tool_use":
            message.setdefault("tool_calls", []).append(_call(start, text))
        else:
            name = _TEXT_FIELDS[start.kind]
            message[name] = (message.get(name) or "") + text
    if "tool_calls" not in message:
        message["content"] = message["content"] or ""
    return _completion(answer, "chat.completion", message=message) | {"usage": _usage(answer.usage)}


def stream(answer: Answer, update: Update) -> bytes:
    match update:
        case Started():
            return _chunk(answer, role="assistant", content="")
        case BlockStart(kind="tool_use"):
            return _call_chunk(answer, _call(update, ""))
        case Delta(text) if answer.blocks[-1][0].kind == "tool_use":
            return _call_chunk(answer, {"function": {"arguments": text}})
        case Delta(text):
            return _chunk(answer, **{_TEXT_FIELDS[answer.blocks[-1][0].kind]: text})
        case Finished():
            totals = _completion(answer, "chat.completion.chunk")
            totals |= {"choices": [], "usage": _usage(answer.usage)}
            usage = sse(totals) if answer.reports_usage else b""
            return _chunk(answer) + usage + b"data: [DONE]\n\n"
        case Failed():
            return sse(error_body(ApiError(500, "The reply broke off.")))
    return b""


def _completion(answer: Answer, kind: str, **choice: Any) -> Fields:
    reason = _FINISH_REASONS[answer.stop.reason] if answer.stop else None
    return {
        "id": answer.id,
        "object": kind,
        "created": int(answer.created_s),
        "model": answer.model,
        "choices": [{"index": 0, **choice, "logprobs": None, "finish_reason": reason}],
    }


def _call(start: BlockStart, arguments: str) -> Fields:
    function = {"name": start.tool_name, "arguments": arguments}
    return {"id": start.call_id, "type": "function", "function": function}


def _call_chunk(answer: Answer, call: Fields) -> bytes:
    index = sum(start.kind == "tool_use" for start, _ in answer.blocks) - 1
    return _chunk(answer, tool_calls=[{"index": index, **call}])


def _chunk(answer: Answer, **delta: Any) -> bytes:
    return sse(_completion(answer, "chat.completion.chunk", delta=delta))


def _usage(usage: Usage) -> Fields:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.prompt_tokens + usage.output_tokens,
        "prompt_tokens_details": cache_details(usage),
    }
