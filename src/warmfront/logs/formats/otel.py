"""OpenTelemetry spans, in the GenAI conventions or OpenInference's.

One call may carry its usage on several nested spans, and an agent's span carries a sum. Only the
innermost counts, which is not known until the file ends.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from warmfront.apis.exchange import Exchange
from warmfront.apis.fields import RecordError, first_count, object_at, objects_at, text_at
from warmfront.apis.openai_chat.bill import split_prompt
from warmfront.apis.reader import read_terms
from warmfront.apis.table import holds_prompt
from warmfront.cache.bill import Bill
from warmfront.diagnosis.results import Unjudged
from warmfront.logs.formats.base import LogFormat, Origin, billed_exchange, stored_object
from warmfront.logs.formats.span_prompts import CONTENT, chat_body
from warmfront.logs.values import parse_time_s
from warmfront.prompt.jsontext import Fields

MAX_HELD_CHARS = 128 * 2**20
"""Of the request bodies in one file. Later spans are read by their usage alone."""


def _names(gen_ai: str, open_inference: str = "", ai_sdk: str = "") -> tuple[str, ...]:
    return (
        *(f"gen_ai.usage.{name}" for name in gen_ai.split()),
        *(f"llm.token_count.{name}" for name in open_inference.split()),
        *(f"ai.usage.{name}" for name in ai_sdk.split()),
    )


_INPUT = _names("input_tokens prompt_tokens", "prompt")
_OUTPUT = _names("output_tokens completion_tokens", "completion")
_READ = _names(
    "cache_read.input_tokens cache_read_input_tokens details.cache_read_tokens input_tokens.cached "
    "details.cache_read_input_tokens",
    "prompt_details.cache_read",
    "cachedInputTokens inputTokenDetails.cacheReadTokens",
)
_WRITE = _names(
    "cache_creation.input_tokens cache_write.input_tokens cache_creation_input_tokens "
    "details.cache_write_tokens details.cache_creation_input_tokens input_tokens.cache_write",
    "prompt_details.cache_write",
    "inputTokenDetails.cacheWriteTokens",
)
_SHORT, _LONG = _names("input_tokens.cache_write_5m"), _names("input_tokens.cache_write_1h")
_KIND = ("openinference.span.kind", "gen_ai.operation.name", "llm.request.type")
_CALLS = ("llm", "chat", "generate_content", "text_completion")
_SUMS = ("agent", "chain", "invoke_agent", "invoke_workflow")
_MODEL = ("gen_ai.response.model", "gen_ai.request.model", "llm.model_name")
_HOST = ("gen_ai.provider.name", "gen_ai.system", "llm.provider", "llm.system")
_TIER = ("openai.response.service_tier", "gen_ai.openai.response.service_tier")

_Key = tuple[str, str]


class Spans(LogFormat):
    name = "OpenTelemetry spans"

    def __init__(self, origin: Origin) -> None:
        super().__init__(origin)
        self._parents: dict[_Key, str] = {}
        self._billed: dict[_Key, tuple[Exchange, Fields]] = {}
        self._unbilled: dict[_Key, int] = {}
        self._held_chars = 0

    def recognises(self, record: Fields) -> bool:
        return "resourceSpans" in record or "batches" in record

    def read(self, record: Fields, line: int) -> Iterable[Exchange]:
        for batch in objects_at(record, "resourceSpans") or objects_at(record, "batches"):
            service = text_at(_attributes(object_at(batch, "resource")), "service.name")
            scopes = objects_at(batch, "scopeSpans") + objects_at(
                batch, "instrumentationLibrarySpans"
            )
            for span in (span for scope in scopes for span in objects_at(scope, "spans")):
                try:
                    self._note(span, service, line)
                except RecordError as error:
                    self.origin.on_problem(line, str(error))
        return ()

    def finish(self) -> Iterator[Exchange]:
        outer = {each for key in self._billed for each in self._above(key)}
        for key, line in self._unbilled.items():
            if key not in outer and not any(each in self._billed for each in self._above(key)):
                self.origin.on_problem(line, "a call with no usage, so it is left out")
        for key in list(self._billed):
            exchange, content = self._billed.pop(key)
            if key not in outer:
                with suppress(RecordError):
                    _add_request(exchange, content)
                yield exchange

    def _above(self, key: _Key) -> set[_Key]:
        found = set()
        while (parent := self._parents.get(key)) and (key := (key[0], parent)) not in found:
            found.add(key)
        return found

    def _note(self, span: Fields, service: str, line: int) -> None:
        key = text_at(span, "traceId"), text_at(span, "spanId") or f"{len(self._parents)}"
        self._parents[key] = text_at(span, "parentSpanId")
        values = _attributes(span)
        kind = _first_text(values, _KIND).lower()
        prompt = first_count(values, *_INPUT)
        if (
            "embed" in kind
            or prompt is None
            or not (prompt or first_count(values, *_READ, *_WRITE))
        ):
            failed = object_at(span, "status").get("code") in (2, "2", "STATUS_CODE_ERROR")
            if kind in _CALLS and not failed:
                self._unbilled[key] = line
            return
        start_s = parse_time_s(_nanoseconds(span) / 1e9 or None)
        host, model = _first_text(values, _HOST), _first_text(values, _MODEL)
        exchange = billed_exchange(host, model, _bill(values, prompt), start_s)
        exchange.line, exchange.project, exchange.loose_conversation = line, service, True
        exchange.conversation = (
            _first_text(values, ("gen_ai.conversation.id", "session.id")) or key[0]
        )
        exchange.record_id = f"span {key} {start_s}"
        exchange.unjudged = Unjudged.SEVERAL_CALLS if kind in _SUMS else None
        content = {name: value for name, value in values.items() if name.startswith(CONTENT)}
        if kind == "llm" and "input.value" in values:
            content["input.value"] = values["input.value"]
        self._held_chars += sum(len(each) for each in content.values() if isinstance(each, str))
        self._billed[key] = exchange, content if self._held_chars <= MAX_HELD_CHARS else {}


def _add_request(exchange: Exchange, content: Fields) -> None:
    """OpenInference often has the body as it was sent. Other spans have a view of the prompt."""
    body = stored_object(content.get("input.value"))
    if "model" in body and holds_prompt(body):
        exchange.request = body
    elif not exchange.unjudged and (viewed := chat_body(content)):
        exchange.request, exchange.rewritten = {"model": exchange.model, **viewed}, True


def _bill(values: Fields, prompt: int) -> Bill:
    read, written, short, long, output = (
        first_count(values, *names) for names in (_READ, _WRITE, _SHORT, _LONG, _OUTPUT)
    )
    all_written = written or (short or 0) + (long or 0)
    return Bill(
        split_prompt(prompt, read or 0, all_written, long or 0, output or 0),
        read_terms({"service_tier": _first_text(values, _TIER)}, {}),
        splits_lifetimes=long is not None,
        counts_cache=read is not None or written is not None or all_written > 0,
    )


def _nanoseconds(span: Fields) -> float:
    try:
        return float(span.get("startTimeUnixNano") or 0)
    except (TypeError, ValueError, OverflowError):
        raise RecordError("startTimeUnixNano is no number") from None


def _attributes(holder: Fields) -> dict[str, Any]:
    """Each value stands under the name of its type."""
    try:
        return {
            each["key"]: value
            for each in holder.get("attributes") or ()
            for value in (each.get("value") or {}).values()
        }
    except (TypeError, KeyError, AttributeError):
        raise RecordError("attributes are not a list of keys and typed values") from None


def _first_text(values: Fields, names: tuple[str, ...]) -> str:
    return next((text_at(values, name) for name in names if values.get(name)), "")
