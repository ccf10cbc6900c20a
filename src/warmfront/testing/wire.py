"""A short text answer, as each provider puts it on the wire."""

import json
from typing import Any, NamedTuple
from zlib import crc32

from warmfront.apis.exchange import Provider
from warmfront.cache.usage import Usage
from warmfront.prompt.model import Dialect

_Fields = dict[str, Any]


class Answer(NamedTuple):
    status: int
    headers: dict[str, str]
    chunks: list[bytes]


class Reply(NamedTuple):
    number: int
    model: str
    text: str | None
    """None for a request that only warms the cache."""
    usage: Usage
    created_s: int


def answer(dialect: Dialect, reply: Reply, request: _Fields, *, streamed: bool) -> Answer:
    if dialect is Dialect.CONVERSE:
        return _converse_stream(reply) if streamed else json_answer(200, _converse(reply))
    if dialect is Dialect.OPENAI_CHAT:
        return _chat_stream(reply, request) if streamed else json_answer(200, _chat(reply))
    if dialect is Dialect.OPENAI_RESPONSES:
        return _events(_response_events(reply)) if streamed else json_answer(200, _response(reply))
    return _events(_message_events(reply)) if streamed else json_answer(200, _message(reply))


def error(provider: Provider, status: int, message: str, code: str = "") -> Answer:
    kind = "not_found_error" if status == 404 else "invalid_request_error"
    if provider is Provider.BEDROCK:
        refusal = json_answer(status, {"message": message})
        refusal.headers["x-amzn-errortype"] = "ValidationException"
        return refusal
    detail: _Fields = {"type": kind, "message": message}
    if code:
        detail["details"] = {"error_code": code}
    if provider is Provider.OPENAI:
        return json_answer(status, {"error": {**detail, "param": None, "code": None}})
    return json_answer(status, {"type": "error", "error": detail, "request_id": "req_fake"})


def json_answer(status: int, body: _Fields) -> Answer:
    data = json.dumps(body).encode()
    headers = {"content-type": "application/json", "content-length": str(len(data))}
    return Answer(status, headers, [data])


def _events(events: list[_Fields]) -> Answer:
    lines = (f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)
    return Answer(200, {"content-type": "text/event-stream"}, [line.encode() for line in lines])


def _message(reply: Reply) -> _Fields:
    usage = reply.usage
    return {
        "id": f"msg_{reply.number}",
        "type": "message",
        "role": "assistant",
        "model": reply.model,
        "content": [] if reply.text is None else [{"type": "text", "text": reply.text}],
        "stop_reason": "max_tokens" if reply.text is None else "end_turn",
        "stop_sequence": None,
        "usage": {
            "input_tokens": usage.uncached_tokens,
            "cache_read_input_tokens": usage.read_tokens,
            "cache_creation_input_tokens": usage.written_tokens,
            "cache_creation": {
                "ephemeral_5m_input_tokens": usage.short_write_tokens,
                "ephemeral_1h_input_tokens": usage.long_write_tokens,
            },
            "output_tokens": usage.output_tokens,
        },
    }


def _message_events(reply: Reply) -> list[_Fields]:
    message, delta = _message(reply), {"type": "text_delta", "text": reply.text}
    return [
        {"type": "message_start", "message": {**message, "content": [], "stop_reason": None}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {
            "type": "message_delta",
            "delta": {"stop_reason": message["stop_reason"], "stop_sequence": None},
            "usage": {"output_tokens": reply.usage.output_tokens},
        },
        {"type": "message_stop"},
    ]


def _chat(reply: Reply) -> _Fields:
    usage, message = reply.usage, {"role": "assistant", "content": reply.text}
    return {
        "id": f"chatcmpl-{reply.number}",
        "object": "chat.completion",
        "created": reply.created_s,
        "model": reply.model,
        "choices": [{"index": 0, "message": message, "finish_reason": "stop"}],
        "usage": {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.output_tokens,
            "total_tokens": usage.prompt_tokens + usage.output_tokens,
            "prompt_tokens_details": _openai_details(usage),
        },
    }


def _chat_stream(reply: Reply, request: _Fields) -> Answer:
    whole = {**_chat(reply), "object": "chat.completion.chunk"}
    choices = (
        {"index": 0, "delta": whole["choices"][0]["message"], "finish_reason": None},
        {"index": 0, "delta": {}, "finish_reason": "stop"},
    )
    chunks = [{**whole, "choices": [choice], "usage": None} for choice in choices]
    if (request.get("stream_options") or {}).get("include_usage"):
        chunks.append({**whole, "choices": []})
    lines = [f"data: {data}\n\n".encode() for data in (*map(json.dumps, chunks), "[DONE]")]
    return Answer(200, {"content-type": "text/event-stream"}, lines)


def _openai_details(usage: Usage) -> _Fields:
    details: _Fields = {
        "cached_tokens": usage.read_tokens,
        "cache_write_tokens": usage.written_tokens,
    }
    if usage.long_write_tokens:
        details["cache_write_tokens_details"] = {
            "ttl_30m_tokens": usage.short_write_tokens,
            "ttl_12h_tokens": usage.long_write_tokens,
        }
    return details


def _response(reply: Reply) -> _Fields:
    usage = reply.usage
    item = {
        "id": f"msg_{reply.number}",
        "type": "message",
        "role": "assistant",
        "status": "completed",
        "content": [{"type": "output_text", "text": reply.text, "annotations": []}],
    }
    return {
        "id": f"resp_{reply.number}",
        "object": "response",
        "created_at": reply.created_s,
        "model": reply.model,
        "status": "completed",
        "output": [] if reply.text is None else [item],
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": _openai_details(usage),
            "output_tokens": usage.output_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": usage.prompt_tokens + usage.output_tokens,
        },
    }


def _response_events(reply: Reply) -> list[_Fields]:
    response = _response(reply)
    begun: _Fields = {**response, "status": "in_progress", "output": [], "usage": None}
    events: list[tuple[str, _Fields]] = [("created", {"response": begun})]
    for item in response["output"]:
        part, place = item["content"][0], {"output_index": 0}
        inside = {**place, "item_id": item["id"], "content_index": 0}
        events += [
            ("output_item.added", {**place, "item": {**item, "content": []}}),
            ("content_part.added", {**inside, "part": {**part, "text": ""}}),
            ("output_text.delta", {**inside, "delta": reply.text, "logprobs": []}),
            ("output_text.done", {**inside, "text": reply.text, "logprobs": []}),
            ("content_part.done", {**inside, "part": part}),
            ("output_item.done", {**place, "item": item}),
        ]
    events.append(("completed", {"response": response}))
    return [
        {"type": f"response.{name}", "sequence_number": number, **fields}
        for number, (name, fields) in enumerate(events)
    ]


def _converse(reply: Reply) -> _Fields:
    usage = reply.usage
    writes = (("1h", usage.long_write_tokens), ("5m", usage.short_write_tokens))
    return {
        "output": {"message": {"role": "assistant", "content": [{"text": reply.text}]}},
        "stopReason": "end_turn",
        "usage": {
            "inputTokens": usage.uncached_tokens,
            "outputTokens": usage.output_tokens,
            "totalTokens": usage.prompt_tokens + usage.output_tokens,
            "cacheReadInputTokens": usage.read_tokens,
            "cacheWriteInputTokens": usage.written_tokens,
            "cacheDetails": [{"ttl": ttl, "inputTokens": size} for ttl, size in writes if size],
        },
        "metrics": {"latencyMs": 0},
    }


def _converse_stream(reply: Reply) -> Answer:
    whole = _converse(reply)
    frames = [
        _frame("messageStart", {"role": "assistant"}),
        _frame("contentBlockDelta", {"contentBlockIndex": 0, "delta": {"text": reply.text}}),
        _frame("contentBlockStop", {"contentBlockIndex": 0}),
        _frame("messageStop", {"stopReason": whole["stopReason"]}),
        _frame("metadata", {"usage": whole["usage"], "metrics": whole["metrics"]}),
    ]
    return Answer(200, {"content-type": "application/vnd.amazon.eventstream"}, frames)


def _frame(event: str, fields: _Fields) -> bytes:
    """One message of an AWS event stream. A header's type 7 is a string."""
    named = {":event-type": event, ":content-type": "application/json", ":message-type": "event"}
    headers = b"".join(
        len(name).to_bytes(1) + name.encode() + b"\x07" + len(value).to_bytes(2) + value.encode()
        for name, value in named.items()
    )
    payload = json.dumps(fields).encode()
    lengths = (16 + len(headers) + len(payload)).to_bytes(4) + len(headers).to_bytes(4)
    message = lengths + crc32(lengths).to_bytes(4) + headers + payload
    return message + crc32(message).to_bytes(4)
