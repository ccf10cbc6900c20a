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
from warmfront.apis.frames import sse
from warmfront.cache.usage import Usage
from warmfront.prompt.jsontext import Fields, decode

SIGNATURE = "d2FybWZyb250"
"""Never checked. Without one, agent frameworks drop a thought from the history they send back."""

_DELTAS = {
    "text": ("text_delta", "text"),
    "thinking": ("thinking_delta", "thinking"),
    "tool_use": ("input_json_delta", "partial_json"),
}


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
    return b""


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
