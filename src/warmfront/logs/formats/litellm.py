"""LiteLLM's standard logging payloads and spend logs.

Usage has OpenAI's shape for every provider, with Anthropic's counts beside it as copies.
"""

from collections.abc import Iterable

from warmfront.apis.exchange import Exchange
from warmfront.apis.fields import RecordError, object_at, objects_at, text_at
from warmfront.apis.reader import read_response
from warmfront.apis.table import holds_prompt
from warmfront.cache.bill import Terms
from warmfront.diagnosis.results import Unjudged
from warmfront.logs.formats.base import LogFormat, billed_exchange, placed, stored_object
from warmfront.logs.values import parse_time_s
from warmfront.prompt.jsontext import Fields, encode

_PATHS = {"completion": "/chat/completions", "messages": "/messages", "responses": "/responses"}
"""By how a `call_type` ends."""
_NO_PROMPT_CACHE = ("embed", "image", "rerank", "moderation", "speech", "transcri", "mcp", "search")
_ALTERED = (b"litellm_truncated", b"redacted-by-litellm")


class LiteLlmLog(LogFormat):
    name = "a LiteLLM log"

    def recognises(self, record: Fields) -> bool:
        return "call_type" in record and "startTime" in record

    def read(self, record: Fields, line: int) -> Iterable[Exchange]:
        return placed(_exchange(record), line)


def _exchange(record: Fields) -> Exchange | None:
    kind, metadata = text_at(record, "call_type"), stored_object(record.get("metadata"))
    # That is LiteLLM's own cache of answers, which calls no provider.
    replayed = str(record.get("cache_hit")).lower() in ("true", "t")
    failed = "failure" in (record.get("status"), metadata.get("status"))
    if replayed or failed or any(word in kind for word in _NO_PROMPT_CACHE):
        return None
    response = stored_object(record.get("response"))
    totals = {name: record.get(name) for name in ("prompt_tokens", "completion_tokens")}
    usage = object_at(metadata, "usage_object") or object_at(response, "usage")
    usage = usage or totals | object_at(metadata, "additional_usage_values")
    reply = read_response({**response, "usage": usage})
    if reply.bill is None or not any(reply.bill.usage):
        if _path(kind):
            raise RecordError("a call with no usage, so it is left out")
        return None
    host, model = text_at(record, "custom_llm_provider"), text_at(record, "model")
    exchange = billed_exchange(host, model, reply.bill, parse_time_s(record.get("startTime")))
    if kind.endswith("retrieve_batch"):
        # The row is written when a batch has ended, and sums all its lines.
        exchange.bill = reply.bill._replace(terms=Terms("batch"))
        exchange.requests, exchange.unjudged = None, Unjudged.SUM
    exchange.first_token_s = parse_time_s(record.get("completionStartTime"))
    exchange.response_id = text_at(record, "request_id") or text_at(record, "id")
    exchange.stop_reason, exchange.client = reply.stop_reason, "litellm"
    exchange.conversation = text_at(record, "session_id") or text_at(record, "trace_id") or None
    exchange.loose_conversation = True
    exchange.project = (
        text_at(metadata, "user_api_key_team_alias")
        or text_at(metadata, "user_api_key_alias")
        or text_at(record, "team_id")
    )
    exchange.request = _request(record, kind, cached=reply.bill.usage.cached_tokens > 0)
    # The host tells the price, and the path tells the dialect that the body was logged in.
    exchange.url = text_at(record, "api_base").partition("?")[0].rstrip("/") + _path(kind)
    return exchange


def _path(kind: str) -> str:
    return next((path for ending, path in _PATHS.items() if kind.endswith(ending)), "")


def _request(record: Fields, kind: str, *, cached: bool) -> Fields | None:
    """None where the log's body is not what the provider got."""
    body, messages = (
        stored_object(record.get("proxy_server_request")),
        objects_at(record, "messages"),
    )
    if not holds_prompt(body) and messages and not kind.endswith("responses"):
        body = {**object_at(record, "model_parameters"), "messages": messages}
        if kind.endswith("messages") and messages[0].get("role") == "system":
            body |= {"system": messages[0].get("content"), "messages": messages[1:]}
    if not holds_prompt(body) or not _path(kind):
        return None
    text = encode(body)
    injected = cached and "claude" in text_at(record, "model") and b'"cache_control"' not in text
    return None if injected or any(mark in text for mark in _ALTERED) else body
