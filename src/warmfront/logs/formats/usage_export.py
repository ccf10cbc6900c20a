"""Anthropic's and OpenAI's usage reports, as JSON or CSV. A row is a sum, and never one request."""

from collections.abc import Iterable
from datetime import UTC, datetime
from functools import partial

from warmfront.apis.exchange import Exchange
from warmfront.apis.fields import RecordError, first_count, object_at, objects_at, text_at
from warmfront.apis.openai_chat.bill import split_prompt
from warmfront.apis.reader import read_terms
from warmfront.cache.bill import Bill, Share
from warmfront.cache.usage import Usage
from warmfront.diagnosis.results import Unjudged
from warmfront.logs.formats.base import LogFormat, billed_exchange, needed_count, placed
from warmfront.logs.values import parse_time_s
from warmfront.prompt.jsontext import Fields

_CONSOLE = "usage_input_tokens_"
_GROUPED_BY = (
    "model model_version workspace workspace_id api_key api_key_id project_id user_id batch "
    "usage_type service_tier context_window inference_geo speed api_source product "
    "completion_window"
)
_UNIQUE_IDS = ("workspace_id", "api_key_id", "project_id")
_BUCKETS_S = (60, 3600, 86_400)
_AUDIO_IN_TOTALS_S = datetime(2025, 1, 1, tzinfo=UTC).timestamp()
"""OpenAI's reports of 2024 count audio apart."""


class UsageExport(LogFormat):
    name = "a provider's usage export"

    def recognises(self, record: Fields) -> bool:
        if "results" in record:
            return "starting_at" in record or "start_time" in record
        return "usage_date_utc" in record or "num_model_requests" in record

    def read(self, record: Fields, line: int) -> Iterable[Exchange]:
        if "results" in record:
            return self.each(objects_at(record, "results"), partial(_exchange, record), line)
        return placed(_exchange(record, record), line)


def _exchange(bucket: Fields, row: Fields) -> Exchange | None:
    """None for an idle bucket."""
    if "amount" in row or "cost_usd" in row:
        raise RecordError("a cost export, which has no tokens; download the usage instead")
    start = bucket.get("starting_at") or bucket.get("start_time") or bucket.get("usage_date_utc")
    start_s, of_openai = parse_time_s(start), "num_model_requests" in row
    if not any(value for name, value in row.items() if "tokens" in name or "requests" in name):
        return None
    if start_s is None:
        raise RecordError("a row with no date, which may be a total, so it is left out")
    if of_openai and "output_tokens" not in row:
        # Embeddings and the like.
        return None
    bill = _openais(row, start_s) if of_openai else _anthropics(row)
    batch = str(row.get("batch")).lower() == "true" or text_at(row, "usage_type").lower() == "batch"
    bill = bill._replace(terms=read_terms(row | {"service_tier": "batch"} if batch else row, {}))
    model = text_at(row, "model") or text_at(row, "model_version")
    exchange = billed_exchange("openai" if of_openai else "anthropic", model, bill, start_s)
    exchange.requests, exchange.unjudged = (
        first_count(row, "num_model_requests", "requests"),
        Unjudged.SUM,
    )
    exchange.workspace = text_at(row, "workspace") or text_at(row, "workspace_id")
    exchange.project = text_at(row, "project_id") or text_at(row, "api_key")
    groups = [str(row.get(name) or "").lower() for name in _GROUPED_BY.split()]
    exchange.record_id = f"sum {exchange.provider} {_period(bucket, start_s)} {groups}"
    # The providers' ids are unique, so rows with equal ones are of one organisation.
    owned = any(row.get(name) for name in _UNIQUE_IDS)
    exchange.may_be_superseded = owned or _is_partial(bucket, start_s)
    return exchange if any(bill.usage) else None


def _period(bucket: Fields, start_s: float) -> tuple[float, float] | float:
    """The whole minute, hour or day, since a download may begin or end within one."""
    end_s = parse_time_s(bucket.get("ending_at") or bucket.get("end_time"))
    if end_s is None:
        return start_s
    width_s = next((each for each in _BUCKETS_S if end_s - start_s <= each), _BUCKETS_S[-1])
    return start_s // width_s, width_s


def _is_partial(bucket: Fields, start_s: float) -> bool:
    end_s = parse_time_s(bucket.get("ending_at") or bucket.get("end_time"))
    return end_s is not None and end_s - start_s not in _BUCKETS_S


def _anthropics(row: Fields) -> Bill:
    in_console = f"{_CONSOLE}no_cache" in row
    counts = row | object_at(row, "cache_creation")
    read, short, long, output = (
        first_count(counts, *names) or 0
        for names in (
            ("cache_read_input_tokens", f"{_CONSOLE}cache_read"),
            ("ephemeral_5m_input_tokens", f"{_CONSOLE}cache_write_5m", f"{_CONSOLE}cache_write"),
            ("ephemeral_1h_input_tokens", f"{_CONSOLE}cache_write_1h"),
            ("output_tokens", "usage_output_tokens"),
        )
    )
    uncached = needed_count(row, f"{_CONSOLE}no_cache" if in_console else "uncached_input_tokens")
    needed_count(row, f"{_CONSOLE}cache_read" if in_console else "cache_read_input_tokens")
    return Bill(Usage(uncached, read, short, long, output))


def _openais(row: Fields, start_s: float) -> Bill:
    def count(name: str) -> int:
        return first_count(row, f"{name}_tokens") or 0

    heard, spoken = count("input_audio"), count("output_audio")
    apart = start_s < _AUDIO_IN_TOTALS_S
    usage = split_prompt(
        needed_count(row, "input_tokens") + heard * apart,
        count("input_cached"),
        count("input_cache_write"),
        count("input_cache_write_12h"),
        count("output") + spoken * apart,
    )
    audio = Usage(heard, count("input_cached_audio"), output_tokens=spoken)
    return Bill(usage, shares=(Share(audio, modality="audio"),) if any(audio) else ())
