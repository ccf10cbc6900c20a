"""Langfuse's observations: a trace's download, the API's pages, and exports of its tables."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from warmfront.apis.exchange import Exchange
from warmfront.apis.fields import RecordError, object_at, objects_at, text_at, token_count
from warmfront.apis.openai_chat.bill import split_prompt
from warmfront.cache.bill import Bill
from warmfront.cache.usage import Usage
from warmfront.logs.formats.base import (
    LogFormat,
    billed_exchange,
    needed_count,
    placed,
    stored_object,
)
from warmfront.logs.values import parse_time_s
from warmfront.prompt.jsontext import Fields

_INPUTS = ("input", "input_tokens", "prompt_tokens", "prompt")
_OUTPUTS = ("output", "output_tokens", "completion_tokens", "completion")


class Langfuse(LogFormat):
    name = "a Langfuse export"

    def recognises(self, record: Fields) -> bool:
        if "traceId" in record or "trace_id" in record:
            return "type" in record and ("startTime" in record or "start_time" in record)
        return "observations" in record or "observations" in object_at(record, "trace")

    def read(self, record: Fields, line: int) -> Iterable[Exchange]:
        if "type" in record:
            return placed(_exchange({}, record), line)
        trace = object_at(record, "trace") or record
        found = objects_at(record, "observations") or objects_at(trace, "observations")
        return self.each(found, partial(_exchange, trace))


def _exchange(trace: Fields, observation: Fields) -> Exchange | None:
    """Only a generation is a call. An agent's usage is a sum, or a copy."""

    def field(*names: str) -> Any:
        return next(filter(None, map(observation.get, names)), None)

    kind = text_at(observation, "type").strip().upper()
    if kind != "GENERATION":
        if not (kind.isascii() and kind.isalpha()):
            raise RecordError("an observation whose `type` is not one of Langfuse's")
        return None
    model = str(field("model", "provided_model_name", "providedModelName") or "")
    details = stored_object(field("usageDetails", "usage_details", "usage"))
    if "input" in details and observation.get("level") != "ERROR":
        needed_count(details, "input")
    bill = _bill({name: n for name, n in details.items() if n is not None and name != "unit"})
    if "embed" in model or (bill is None and observation.get("level") == "ERROR"):
        return None
    if bill is None:
        raise RecordError("a generation with no usage, so it is left out")
    exchange = billed_exchange("", model, bill, parse_time_s(field("startTime", "start_time")))
    exchange.first_token_s = parse_time_s(field("completionStartTime", "completion_start_time"))
    trace_id = field("traceId", "trace_id")
    session = trace.get("sessionId") or field("sessionId", "session_id") or trace_id
    exchange.conversation, exchange.loose_conversation = str(session or "") or None, True
    exchange.project = str(field("projectId", "project_id") or "")
    if observation.get("id"):
        exchange.record_id = f"observation {trace_id} {observation['id']}"
    return exchange


def _bill(details: Fields) -> Bill | None:
    """The keys are free, and meant to be disjoint. In some spans of 2025 they are subsets."""
    prompt = output = read = written = long = more_input = more_output = by_lifetime = 0
    counts_cache = False
    for name in details:
        count, cache = token_count(details, name), "cache" in name.lower()
        counts_cache |= cache
        if "ephemeral" in name and not cache:
            # LangChain's writes, by lifetime. Older releases repeat their sum beside them.
            by_lifetime, counts_cache = by_lifetime + count, True
            long += count if "1h" in name else 0
            continue
        if name in _INPUTS:
            prompt = max(prompt, count)
        elif name in _OUTPUTS:
            output = max(output, count)
        elif cache and ("creation" in name.lower() or "write" in name.lower()):
            written += count
            long += count if "1h" in name else 0
        elif cache and "miss" not in name:
            # Two spellings of the read are one count, and a read of another modality is more.
            read = read + count if "audio" in name else max(read, count)
        elif name.startswith(("input", "prompt")):
            more_input += count
        elif name.startswith(("output", "completion", "reasoning", "thought")):
            more_output += count
    written = max(written, by_lifetime)
    if not (prompt or read or written or more_input):
        return None
    if prompt + output == token_count(details, "total"):
        usage = split_prompt(prompt, read, written, long, output)
    else:
        usage = Usage(prompt + more_input, read, written - long, long, output + more_output)
    return Bill(usage, counts_cache=counts_cache)
