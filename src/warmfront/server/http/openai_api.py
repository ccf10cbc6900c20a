"""The replies of OpenAI's Chat Completions API."""

from typing import Any

import orjson

from warmfront.apis.exchange import Provider
from warmfront.cache.usage import Usage
from warmfront.chat.base import BlockStart, Delta
from warmfront.server.http.dialect import Answer, Ask, Dialect
from warmfront.server.http.errors import ApiError
from warmfront.server.http.openai_requests import read
from warmfront.server.scheduling.jobs import Failed, Finished, Started, Update

_FINISH_REASONS = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "max_tokens": "length",
    "tool_use": "tool_calls",
}
_TEXT_FIELDS = {"text": "content", "thinking": "reasoning_content"}


def whole(answer: Answer) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "assistant", "content": None, "refusal": None}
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


def stream(ask: Ask, answer: Answer, update: Update) -> bytes:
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
            usage = _event(totals) if ask.reports_usage else b""
            return _chunk(answer) + usage + b"data: [DONE]\n\n"
        case Failed():
            return _event(error(ApiError(500, "The reply broke off."), ""))
    return b""


def error(fault: ApiError, request_id: str) -> dict[str, Any]:
    return {"error": {"message": str(fault), "type": fault.type, "param": None, "code": fault.code}}


def _completion(answer: Answer, kind: str, **choice: Any) -> dict[str, Any]:
    reason = _FINISH_REASONS[answer.stop.reason] if answer.stop else None
    return {
        "id": answer.id,
        "object": kind,
        "created": int(answer.created_s),
        "model": answer.model,
        "choices": [{"index": 0, **choice, "logprobs": None, "finish_reason": reason}],
    }


def _call(start: BlockStart, arguments: str) -> dict[str, Any]:
    function = {"name": start.tool_name, "arguments": arguments}
    return {"id": start.call_id, "type": "function", "function": function}


def _call_chunk(answer: Answer, call: dict[str, Any]) -> bytes:
    index = sum(start.kind == "tool_use" for start, _ in answer.blocks) - 1
    return _chunk(answer, tool_calls=[{"index": index, **call}])


def _chunk(answer: Answer, **delta: Any) -> bytes:
    return _event(_completion(answer, "chat.completion.chunk", delta=delta))


def _event(data: dict[str, Any]) -> bytes:
    return b"data: %b\n\n" % orjson.dumps(data)


def _usage(usage: Usage) -> dict[str, Any]:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.prompt_tokens + usage.output_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.read_tokens},
    }


CHAT_COMPLETIONS = Dialect(Provider.OPENAI, "chatcmpl-", read, whole, stream, error, b": ping\n\n")
