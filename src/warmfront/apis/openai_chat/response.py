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
from warmfront.apis.frames import sse
from warmfront.cache.usage import Usage
from warmfront.prompt.jsontext import Fields

_FINISH_REASONS = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "max_tokens": "length",
    "tool_use": "tool_calls",
}
DONE = b"data: [DONE]\n\n"
_TEXT_FIELDS = {"text": "content", "thinking": "reasoning_content"}


def cache_details(answer: Answer) -> Fields:
    """Tokens that were reused count as cached and not as written, with an entry or without."""
    usage = answer.usage
    if (reused := answer.reused_tokens) is not None:
        written = max(usage.cached_tokens - max(reused, usage.read_tokens), 0)
        long = min(usage.long_write_tokens, written)
        usage = Usage(read_tokens=reused, short_write_tokens=written - long, long_write_tokens=long)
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
    return _completion(answer, "chat.completion", message=message) | {"usage": _usage(answer)}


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
            totals |= {"choices": [], "usage": _usage(answer)}
            usage = sse(totals) if answer.reports_usage else b""
            return _chunk(answer) + usage + DONE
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


def _usage(answer: Answer) -> Fields:
    usage = answer.usage
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.prompt_tokens + usage.output_tokens,
        "prompt_tokens_details": cache_details(answer),
    }
