"""The answers and streams of the Responses API. Only one text is written."""

from typing import Any

from warmfront.apis.answer import (
    Answer,
    BlockStart,
    BlockStop,
    Delta,
    Finished,
    Started,
    Update,
)
from warmfront.apis.frames import sse
from warmfront.apis.openai_chat.response import cache_details
from warmfront.prompt.jsontext import Fields


def whole(answer: Answer) -> Fields:
    usage = answer.usage
    counts = {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": cache_details(usage),
        "output_tokens": usage.output_tokens,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": usage.prompt_tokens + usage.output_tokens,
    }
    return {
        "id": answer.id,
        "object": "response",
        "created_at": int(answer.created_s),
        "model": answer.model,
        "status": "completed" if answer.stop else "in_progress",
        "output": [_message(answer, [_text(answer)])] if answer.blocks else [],
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": counts if answer.stop else None,
    }


def stream(answer: Answer, update: Update) -> bytes:
    def event(name: str, **fields: Any) -> bytes:
        kind = f"response.{name}"
        return sse({"type": kind, "sequence_number": next(answer.event_numbers), **fields}, kind)

    place = {"output_index": 0, "item_id": f"msg_{answer.id}", "content_index": 0}
    match update:
        case Started():
            return event("created", response=whole(answer))
        case BlockStart():
            added = event("output_item.added", output_index=0, item=_message(answer, []))
            return added + event("content_part.added", **place, part=_text(answer))
        case Delta(text):
            return event("output_text.delta", **place, delta=text, logprobs=[])
        case BlockStop():
            return (
                event("output_text.done", **place, text=answer.text, logprobs=[])
                + event("content_part.done", **place, part=_text(answer))
                + event("output_item.done", output_index=0, item=whole(answer)["output"][0])
            )
        case Finished():
            return event("completed", response=whole(answer))
    return b""


def _message(answer: Answer, content: list[Fields]) -> Fields:
    message = {"id": f"msg_{answer.id}", "type": "message", "role": "assistant"}
    return {**message, "status": "completed" if content else "in_progress", "content": content}


def _text(answer: Answer) -> Fields:
    return {"type": "output_text", "text": answer.text, "annotations": []}
