"""Model, bill and stop reason out of any provider's response, whole or streamed."""

import re
from base64 import b64decode
from contextlib import suppress
from typing import Any, NamedTuple

from warmfront.apis import self_hosted
from warmfront.apis.anthropic import MESSAGES
from warmfront.apis.anthropic.bill import as_charged, merge_message_delta
from warmfront.apis.api import Api, Provider
from warmfront.apis.codings import Decoder
from warmfront.apis.errors import Failure
from warmfront.apis.fields import RecordError, object_at, text_at, token_count
from warmfront.apis.frames import Framing, WholeBody, framing_for
from warmfront.apis.parts import first_object
from warmfront.apis.table import APIS
from warmfront.cache.bill import STANDARD, Bill, StatedMiss, Terms
from warmfront.cache.usage import Usage
from warmfront.prompt.jsontext import Fields, decode

_EVENT_FIELDS = {
    "id",
    "model",
    "modelVersion",
    "responseId",
    "service_tier",
    "serviceTier",
    "usage",
    "usageMetadata",
    "stopReason",
    "error",
    "amazon-bedrock-invocationMetrics",
    *(self_hosted.SIGNS - {"choices"}),
}
_WRAPPERS = ("message", "response", "interaction", "metadata", "messageStop")
_CLAUDES_FIRST = (MESSAGES, *APIS.values())
_TIERS = ("service_tier", "serviceTier")
_TERMS = frozenset((*_TIERS, "trafficType", "traffic_type", "speed", "inference_geo"))
_USUAL_TERMS = {
    "speed": ("standard", "fast"),
    "inference_geo": ("global", "not_available", "us"),
    "completion_window": ("24h",),
}
_ABOUT_THE_BILL = frozenset(
    (*_TIERS, "usage_at_message_start", "diagnostics", "prompt_cache_diagnostics")
)
_STANDARD_TIERS = ("standard", "default", "auto", "on_demand", "traffic_type_unspecified")

_FAILURE = "warmfront.failure"
"""Among a stream's merged fields: `CUT` from its first event on, and None after its last."""
_FAILURES = tuple(Failure)
_LAST_EVENTS = ("message_stop", "response.completed", "response.incomplete", "response.done")
_LAST_FIELDS = frozenset(("stopReason", "messageStop", "amazon-bedrock-invocationMetrics"))
_FAILED_REASONS = ("failed", "error", "abort", "server_interrupted")
_DELTAS = re.compile(rb"event: (?:content_block_delta|response\.\w+\.delta)\ndata: .*\n\n")
"""Nearly all of a stream, and nothing in them is kept."""


class Response(NamedTuple):
    """What a response says, without the generated text."""

    id: str = ""
    model: str = ""
    bill: Bill | None = None
    stop_reason: str | None = None
    """In the provider's own word."""
    failed: bool = False
    """It holds an error and no bill, whatever its status was."""
    provider: Provider | None = None
    """Whose format the bill is in, where its field names tell."""
    failure: Failure | None = None
    """None if it ended as it should. A stream that fails may have given its bill already."""
    server: str = ""
    """The self-hosted server whose own fields it has."""

    @property
    def usage(self) -> Usage | None:
        return self.bill and self.bill.usage


def read_response(body: Fields | list[Any] | str | bytes) -> Response:
    """Read a parsed body, a list of a stream's events, or the bytes of either.

    Raises RecordError for usage that holds no counts.
    """
    if isinstance(body, dict):
        return _response(_with_stop_reason(body))
    if isinstance(body, list):
        fields: Fields = {}
        for event in body:
            _merge_event(fields, event)
        return _response(fields)
    reader = ResponseReader()
    reader.feed(body.encode(errors="replace") if isinstance(body, str) else body)
    return _response(reader.merged_fields())


class ResponseReader:
    """Watches a body go by, in bounded memory: JSON, server-sent events or an AWS event stream.

    It takes chunks cut anywhere and never raises. It gives up on a body that it cannot decompress.
    """

    def __init__(self, content_encoding: str = "") -> None:
        self.is_answering = False
        """Whether the model has read the prompt, so that what it wrote is in the cache."""
        self.opens_with_error = False
        """An overloaded provider may answer 200 first."""
        self._decoder: Decoder | None = Decoder(content_encoding)
        self._framing: Framing | None = None
        self._fields: Fields = {}

    def feed(self, chunk: bytes) -> None:
        try:
            chunk = self._decoder.decode(chunk) if self._decoder else b""
        except RecordError:
            self._decoder = None
            return
        if self._framing is None:
            if not (chunk := chunk.lstrip(b"\xef\xbb\xbf \t\r\n")):
                return
            self._framing = framing_for(chunk[0])
            self.is_answering = isinstance(self._framing, WholeBody)
            if chunk.startswith(b"<"):
                self._fields[_FAILURE] = Failure.WEB_PAGE
            elif chunk.startswith((b"data:", b"event:", b":", b"\0")):
                self._fields[_FAILURE] = Failure.CUT
        chunk, deltas = _DELTAS.subn(b"", chunk)
        for event in map(_parse, self._framing.feed(chunk)):
            _merge_event(self._fields, event)
            opened = self.is_answering or self.opens_with_error
            if not opened and event and isinstance(event, dict) and "done" not in event:
                self._note_opening(event)
        self.is_answering |= deltas > 0 and not self.opens_with_error

    def usage_so_far(self) -> Usage | None:
        """Claude's streams state the input's bill in their first event."""
        with suppress(RecordError):
            return _response(self._fields).usage
        return None

    def finish(self) -> Response:
        """What the body said. A stream that was cut off gives the usage seen so far."""
        fields = self.merged_fields()
        try:
            return _response(fields)
        except RecordError:
            return Response(failure=fields.get(_FAILURE))

    def merged_fields(self) -> Fields:
        """End the body and give its top-level fields, a stream's merged into one."""
        framing, self._framing = self._framing, None
        for payload in framing.finish() if framing else ():
            value = _parse(payload)
            if isinstance(framing, WholeBody) and value is None:
                # Ollama streams a JSON object a line. Any other such body was cut.
                self._fields[_FAILURE] = Failure.CUT
                value = _parse(payload.rstrip().rpartition(b"\n")[2])
            elif isinstance(value, dict) and not self._fields and not _is_event(value):
                return _with_stop_reason(value)
            # Without `alt=sse`, Gemini streams one JSON array.
            for event in value if isinstance(value, list) else [value]:
                _merge_event(self._fields, event)
        return self._fields

    def _note_opening(self, event: Fields) -> None:
        kind = text_at(event, "type")
        self.opens_with_error = bool(self._fields.get("error"))
        # OpenAI announces a response as soon as it has taken the request.
        announces = kind.startswith("response.") and not kind.startswith("response.output")
        self.is_answering = not (self.opens_with_error or announces or kind == "ping")


def _parse(payload: bytes) -> Any:
    try:
        return decode(payload)
    except (ValueError, RecursionError):
        return {"done": True} if payload.strip() == b"[DONE]" else None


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
    fields.setdefault(_FAILURE, Failure.CUT)
    if event.get("type") == "message_delta":
        merge_message_delta(fields, event)
        return
    if event.get("type") == "error":
        fields["error"] = event
    if event.get("type") == "response.output_item.added":
        # Codex's backend leaves the output out of the last event.
        fields["last_item"] = event.get("item")
    for name in _WRAPPERS:
        if isinstance(inner := event.get(name), dict):
            fields.update(_with_stop_reason(inner))
    for name in _EVENT_FIELDS.intersection(event):
        if event[name]:
            fields[name] = event[name]
    if _is_last(event):
        fields[_FAILURE] = None
    if reason := _listed_stop_reason(event):
        fields["stop_reason"], fields[_FAILURE] = reason, None
        fields["choices"] = event.get("choices")
        # Moonshot streams the usage inside the choice that ends.
        if not event.get("usage") and (usage := first_object(event.get("choices")).get("usage")):
            fields["usage"] = usage


def _is_last(event: Fields) -> bool:
    """Whether an event shows that the answer is whole, other than by a choice's stop reason."""
    if event.get("type") in _LAST_EVENTS or event.get("done") is True:
        return True
    if "interaction" in event:
        return object_at(event, "interaction").get("status") not in (None, "in_progress")
    # Usage with no choice beside it comes after the answer, or for a prompt that was blocked.
    billed = event.get("usage") or event.get("usageMetadata")
    alone = billed and not (event.get("choices") or event.get("candidates"))
    return bool(alone or event.get("stop_reason")) or not _LAST_FIELDS.isdisjoint(event)


def _with_stop_reason(body: Fields) -> Fields:
    reason = ("choices" in body or "candidates" in body) and _listed_stop_reason(body)
    return {**body, "stop_reason": reason} if reason else body


def _listed_stop_reason(body: Fields) -> Any:
    """OpenAI Chat and Gemini give it with each choice. A blocked prompt has none."""
    choice = first_object(body.get("choices") or body.get("candidates"))
    return choice.get("finish_reason") or choice.get("finishReason")


def _response(fields: Fields) -> Response:
    get = fields.get
    usage = (
        get("usage")
        or get("usageMetadata")
        or get("usage_metadata")
        or get("amazon-bedrock-invocationMetrics")
    )
    bill, provider = _bill(usage, fields) if isinstance(usage, dict) else (None, None)
    model = get("model") or get("modelVersion") or get("model_version")
    reason = get("stop_reason") or get("stopReason") or get("status")
    server = "" if self_hosted.SIGNS.isdisjoint(fields) else self_hosted.signed_by(fields)
    if server:
        bill, provider = self_hosted.with_own_counts(bill, fields), provider or Provider.OPENAI
    failure = get(_FAILURE)
    if get("error") or reason in _FAILED_REASONS:
        failure = Failure.ERROR
    if reason == "completed" and _ends_in_a_call(fields):
        reason = "tool_calls"
    return Response(
        text_at(fields, "id" if get("id") else "name"),
        model if isinstance(model, str) else "",
        bill,
        reason if isinstance(reason, str) else None,
        bill is None and bool(get("error")),
        provider,
        Failure(failure) if failure and failure in _FAILURES else None,
        server,
    )


def _ends_in_a_call(fields: Fields) -> bool:
    """The Responses API has no stop reason for this. Only calls for the client have a `call_id`."""
    output = fields.get("output")
    last = output[-1] if isinstance(output, list) and output else fields.get("last_item")
    return isinstance(last, dict) and bool(last.get("call_id"))


def _bill(usage: Fields, fields: Fields) -> tuple[Bill | None, Provider | None]:
    """The field names tell how to count, so a model behind another's format is counted right."""
    of_openai = "prompt_tokens" in usage or "input_tokens_details" in usage
    for api in APIS.values() if of_openai else _CLAUDES_FIRST:
        if bill := api.read_bill(usage):
            break
    else:
        return None, None
    if api is MESSAGES and ("iterations" in usage or fields.get("stop_reason") == "refusal"):
        bill = as_charged(bill, usage, fields)
    if not (_TERMS.isdisjoint(usage) and _ABOUT_THE_BILL.isdisjoint(fields)):
        bill = _annotated(bill, api, usage, fields)
    # Everyone's shortest usage object looks like Anthropic's.
    unsure = api is MESSAGES and "cache_read_input_tokens" not in usage
    return bill, None if unsure else api.provider


def _annotated(bill: Bill, api: Api, usage: Fields, fields: Fields) -> Bill:
    at_start = fields.get("usage_at_message_start")
    if isinstance(at_start, dict) and (first := api.read_bill(at_start)):
        bill = bill._replace(first_call=first.usage)
    if (terms := read_terms(usage, fields)) is not STANDARD:
        bill = bill._replace(terms=terms)
    if fields.get("diagnostics") or fields.get("prompt_cache_diagnostics"):
        bill = bill._replace(stated_miss=_stated_miss(fields))
    return bill


def read_terms(usage: Fields, fields: Fields) -> Terms:
    """The terms that a response says it was served on. What the request asked for may differ."""
    get = usage.get
    tier = get("service_tier") or get("serviceTier") or get("trafficType") or get("traffic_type")
    tier = tier or fields.get("service_tier") or fields.get("serviceTier")
    tier = tier.get("type") if isinstance(tier, dict) else tier
    tier = tier.lower().removeprefix("on_demand_") if isinstance(tier, str) else ""
    tier = "" if tier in _STANDARD_TIERS else tier
    # A term that is not known here counts as a tier, so that it gets no price.
    for name, usual in _USUAL_TERMS.items():
        if (value := get(name)) and str(value).lower() not in usual:
            tier = f"{name} {value}"[:40]
    fast, us_only = get("speed") == "fast", get("inference_geo") == "us"
    return Terms(tier, fast, us_only) if tier or fast or us_only else STANDARD


def _stated_miss(fields: Fields) -> StatedMiss | None:
    if claudes := object_at(object_at(fields, "diagnostics"), "cache_miss_reason"):
        tokens = token_count(claudes, "cache_missed_input_tokens")
        return StatedMiss(text_at(claudes, "type"), tokens)
    openais = object_at(fields, "prompt_cache_diagnostics")
    reason = text_at(openais, "reason")
    return StatedMiss(reason, token_count(openais, "cache_missed_tokens")) if reason else None
