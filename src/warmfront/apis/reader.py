"""Model, usage and stop reason out of any provider's response, whole or streamed."""

from base64 import b64decode
from typing import Any, NamedTuple

import orjson

from warmfront.apis.frames import Framing, framing_for
from warmfront.cache.usage import Usage
from warmfront.logs.counting import count_usage
from warmfront.logs.values import Fields, RecordError

_CONTENT = ("content", "output", "outputs", "choices", "candidates", "instructions", "tools")
_EVENT_FIELDS = (
    "id",
    "model",
    "modelVersion",
    "responseId",
    "service_tier",
    "usage",
    "usageMetadata",
    "stopReason",
    "error",
    "amazon-bedrock-invocationMetrics",
)
_WRAPPERS = ("message", "response", "interaction", "metadata", "messageStop")


class Reply(NamedTuple):
    fields: Fields
    """The response's top-level fields, a stream's merged into one, without the generated text."""
    model: str | None
    usage: Usage | None
    stop_reason: str | None
    """In the provider's own word."""


def read_response(body: Fields | list[Any] | str | bytes) -> Reply:
    """Read a parsed body, a list of a stream's events, or the bytes of either.

    Raises RecordError for usage that holds no counts.
    """
    if isinstance(body, dict):
        return _reply(_without_content(body))
    if isinstance(body, list):
        fields: Fields = {}
        for event in body:
            _merge_event(fields, event)
        return _reply(fields)
    tee = ResponseTee()
    tee.feed(body.encode(errors="replace") if isinstance(body, str) else body)
    return _reply(tee.merged_fields())


class ResponseTee:
    """Watches a body go by, in bounded memory: JSON, server-sent events or an AWS event stream.

    It takes chunks cut anywhere, after any content encoding is undone, and never raises.
    """

    def __init__(self) -> None:
        self._framing: Framing | None = None
        self._fields: Fields = {}

    def feed(self, chunk: bytes) -> None:
        if self._framing is None:
            chunk = chunk.lstrip(b"\xef\xbb\xbf \t\r\n")
            if not chunk:
                return
            self._framing = framing_for(chunk[0])
        for payload in self._framing.feed(chunk):
            _merge_event(self._fields, _parse(payload))

    def finish(self) -> Reply:
        """What the body said, or as much as it had said when it was cut off."""
        fields = self.merged_fields()
        try:
            return _reply(fields)
        except RecordError:
            return Reply(fields, None, None, None)

    def merged_fields(self) -> Fields:
        """End the body and give its top-level fields."""
        framing, self._framing = self._framing, None
        for payload in framing.finish() if framing else ():
            value = _parse(payload)
            if isinstance(value, dict) and not self._fields and not _is_event(value):
                self._fields = _without_content(value)
                continue
            # Without `alt=sse`, Gemini streams one JSON array.
            for event in value if isinstance(value, list) else [value]:
                _merge_event(self._fields, event)
        return self._fields


def _parse(payload: bytes) -> Any:
    try:
        return orjson.loads(payload)
    except orjson.JSONDecodeError:
        return None


def _is_event(value: Fields) -> bool:
    kind = value.get("type")
    return isinstance(kind, str) and kind.startswith(("message_", "response."))


def _merge_event(fields: Fields, event: Any) -> None:
    if not isinstance(event, dict):
        return
    if isinstance(encoded := event.get("bytes"), str):
        # InvokeModel wraps each of the model's own events.
        try:
            event = _parse(b64decode(encoded))
        except ValueError:
            return
        if not isinstance(event, dict):
            return
    if event.get("type") == "message_delta":
        _merge_message_delta(fields, event)
        return
    for name in _WRAPPERS:
        if isinstance(inner := event.get(name), dict):
            fields.update(_without_content(inner))
    fields.update((name, event[name]) for name in _EVENT_FIELDS if event.get(name))
    if reason := _listed_stop_reason(event):
        fields["stop_reason"] = reason


def _merge_message_delta(fields: Fields, event: Fields) -> None:
    """Its counts are cumulative, and may leave out those that have not changed."""
    if isinstance(delta := event.get("delta"), dict):
        fields["stop_reason"] = delta.get("stop_reason") or fields.get("stop_reason")
    first, latest = fields.get("usage"), event.get("usage")
    if not isinstance(latest, dict):
        return
    first = first if isinstance(first, dict) else {}
    # Servers that imitate the API send zeros here for what they counted at the start.
    fields["usage"] = {**latest, **first, **{name: n for name, n in latest.items() if n}}
    if first and latest.get("server_tool_use"):
        # The totals now cover the tools' internal calls too. The first count is the prompt's own.
        fields.setdefault("usage_at_message_start", first)


def _without_content(body: Fields) -> Fields:
    fields = body.copy()
    for name in _CONTENT:
        fields.pop(name, None)
    if len(fields) < len(body) and (reason := _listed_stop_reason(body)):
        fields["stop_reason"] = reason
    return fields


def _listed_stop_reason(body: Fields) -> Any:
    """OpenAI Chat and Gemini give it with each choice."""
    choices = body.get("choices") or body.get("candidates")
    if isinstance(choices, list) and isinstance(choices[0], dict):
        return choices[0].get("finish_reason") or choices[0].get("finishReason")
    return None


def _reply(fields: Fields) -> Reply:
    get = fields.get
    usage = (
        get("usage")
        or get("usageMetadata")
        or get("usage_metadata")
        or get("amazon-bedrock-invocationMetrics")
    )
    model = get("model") or get("modelVersion") or get("model_version")
    reason = get("stop_reason") or get("stopReason") or get("status")
    return Reply(
        fields,
        model if isinstance(model, str) else None,
        count_usage(usage) if isinstance(usage, dict) else None,
        reason if isinstance(reason, str) else None,
    )
