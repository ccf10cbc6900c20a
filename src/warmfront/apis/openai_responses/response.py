"""The answers and streams of the Responses API. Each block is an item of the output."""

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
from warmfront.apis.anthropic.response import SIGNATURE
from warmfront.apis.fields import object_at
from warmfront.apis.frames import sse
from warmfront.apis.openai_chat.response import cache_details
from warmfront.prompt.jsontext import Fields, decode, encode

FREEFORM_KEY = "input"
"""The one argument that carries a freeform tool's input."""
SEARCH_CALL = "tool_search_call"

ECHOED: Fields = {
    **dict.fromkeys(("instructions", "max_output_tokens", "previous_response_id", "reasoning")),
    **dict.fromkeys(("temperature", "top_p", "metadata", "text", "store")),
    "parallel_tool_calls": True,
    "tool_choice": "auto",
    "tools": [],
}
"""The request's fields that a response repeats, and their defaults."""

_ID_PREFIXES = {"text": "msg", "thinking": "rs", "tool_use": "fc"}


def whole(answer: Answer) -> Fields:
    usage, status = answer.usage, _status(answer)
    counts = {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": cache_details(answer),
        "output_tokens": usage.output_tokens,
        "output_tokens_details": {"reasoning_tokens": _thought_tokens(answer)},
        "total_tokens": usage.prompt_tokens + usage.output_tokens,
    }
    error = {"code": "server_error", "message": "The reply broke off."}
    return {
        "id": answer.id,
        "object": "response",
        "created_at": int(answer.created_s),
        "model": answer.model,
        "status": status,
        "error": error if answer.failed else None,
        "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
        "output": output(answer),
        **ECHOED,
        **answer.echo,
        "usage": counts if answer.stop else None,
    }


def output(answer: Answer) -> list[Fields]:
    return [_item(answer, index, done=True) for index in range(len(answer.blocks))]


def stream(answer: Answer, update: Update) -> bytes:
    def event(name: str, /, **fields: Any) -> bytes:
        kind = f"response.{name}"
        return sse({"type": kind, "sequence_number": next(answer.event_numbers), **fields}, kind)

    if isinstance(update, Started):
        return b"".join(event(name, response=whole(answer)) for name in ("created", "in_progress"))
    if isinstance(update, Finished | Failed):
        return event(_status(answer), response=whole(answer))
    index = len(answer.blocks) - 1
    item = _item(answer, index, done=isinstance(update, BlockStop))
    if item["type"] == SEARCH_CALL:
        # The API has no events for a search's arguments, which come with the finished item.
        stage = "added" if isinstance(update, BlockStart) else "done"
        is_delta = isinstance(update, Delta)
        return b"" if is_delta else event(f"output_item.{stage}", output_index=index, item=item)
    place = {"output_index": index, "item_id": item["id"]}
    name, part_name, holder = _names(answer, item)
    place |= {f"{holder}_index": 0} if part_name else {}
    extra: Fields = {"logprobs": []} if item["type"] == "message" else {}
    is_freeform = item["type"] == "custom_tool_call"
    if isinstance(update, Delta):
        # A freeform input is known only once its JSON is whole.
        return b"" if is_freeform else event(f"{name}.delta", **place, delta=update.text, **extra)
    if isinstance(update, BlockStart):
        events = event("output_item.added", output_index=index, item=item)
        part = _part(name, "")
        return events + (event(f"{part_name}.added", **place, part=part) if part_name else b"")
    if part_name:
        part = item[holder][0]
        events = event(f"{name}.done", **place, text=part["text"], **extra)
        events += event(f"{part_name}.done", **place, part=part)
    else:
        events = event(f"{name}.delta", **place, delta=item[holder]) if is_freeform else b""
        events += event(f"{name}.done", **place, name=item["name"], **{holder: item[holder]})
    return events + event("output_item.done", output_index=index, item=item)


def _status(answer: Answer) -> str:
    if answer.stop is None:
        return "failed" if answer.failed else "in_progress"
    # A request that only warms the cache is allowed no tokens, and lacks nothing.
    is_cut = answer.stop.reason == "max_tokens" and answer.usage.output_tokens
    return "incomplete" if is_cut else "completed"


def _thought_tokens(answer: Answer) -> int:
    """A lower bound, since text that is held back joins several tokens in one piece."""
    return sum(len(pieces) for start, pieces in answer.blocks if start.kind == "thinking")


def _names(answer: Answer, item: Fields) -> tuple[str, str, str]:
    """Of an item: the events of its text, those of its part if any, and the field with either."""
    if item["type"] == "function_call":
        return "function_call_arguments", "", "arguments"
    if item["type"] == "custom_tool_call":
        return "custom_tool_call_input", "", "input"
    if item["type"] == "message":
        return "output_text", "content_part", "content"
    # Clients that ask for a summary show nothing else, so it is the whole thought.
    if object_at(answer.echo, "reasoning").get("summary"):
        return "reasoning_summary_text", "reasoning_summary_part", "summary"
    return "reasoning_text", "content_part", "content"


def _item(answer: Answer, index: int, *, done: bool) -> Fields:
    start, pieces = answer.blocks[index]
    text = "".join(pieces) if done else ""
    item: Fields = {
        "id": f"{_ID_PREFIXES[start.kind]}_{answer.id.removeprefix('resp_')}_{index}",
        "status": "completed" if done else "in_progress",
    }
    if start.kind == "tool_use":
        item |= {"type": "function_call", "call_id": start.call_id, "name": start.tool_name}
        item |= answer.call_fields.get(start.tool_name, {})
        if item["type"] == "function_call":
            return item | {"arguments": text}
        arguments = decode(text) if text else {}
        if item["type"] == SEARCH_CALL:
            del item["name"]
            return item | {"arguments": arguments}
        value = arguments.get(FREEFORM_KEY, "")
        return item | {"input": value if isinstance(value, str) else encode(value).decode()}
    if start.kind == "text":
        item |= {"type": "message", "role": "assistant"}
    else:
        item |= {"type": "reasoning", "summary": [], "encrypted_content": SIGNATURE}
    name, _, holder = _names(answer, item)
    return item | {holder: [_part(name, text)] if done else []}


def _part(name: str, text: str) -> Fields:
    if name == "output_text":
        return {"type": name, "text": text, "annotations": [], "logprobs": []}
    return {"type": name.replace("reasoning_summary", "summary"), "text": text}
