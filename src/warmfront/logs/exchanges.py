"""Make an exchange of a request and its response, and of a line in warmfront's log format."""

import re
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

from warmfront.apis.exchange import Exchange, Provider
from warmfront.apis.reader import Reply, read_response
from warmfront.apis.table import detect_dialect
from warmfront.logs.values import Fields, RecordError, header, parse_json, parse_time_s, text_at
from warmfront.prompt.model import Dialect

_ENDPOINTS = {
    Provider.BEDROCK: r"/model/.+/(?:converse|converse-stream|invoke|invoke-with-response-stream)",
    Provider.ANTHROPIC: r"/messages|/anthropic/models/(?!count-tokens).+:(?:stream)?rawpredict",
    Provider.OPENAI: r"/chat/completions|/responses(?:/compact)?",
    Provider.GEMINI: r":(?:stream)?generatecontent|/cachedcontents|/interactions",
}
_FREE_ENDPOINT = re.compile(r"count[_-]?tokens|/input_tokens", re.IGNORECASE)
_URL_MODEL = re.compile(r"/model/(.+)/(?:converse|invoke)|/models/([^/:?]+):")
_PROVIDER_NAMES = {
    **{provider.value: provider for provider in Provider},
    "aws": Provider.BEDROCK,
    "azure": Provider.OPENAI,
    "google": Provider.GEMINI,
}
_USAGE_FIELD_PROVIDERS = {
    "prompt_tokens": Provider.OPENAI,
    "input_tokens_details": Provider.OPENAI,
    "inputTokens": Provider.BEDROCK,
    "totalTokenCount": Provider.GEMINI,
    "promptTokenCount": Provider.GEMINI,
    "total_token_count": Provider.GEMINI,
    "total_input_tokens": Provider.GEMINI,
    "cache_read_input_tokens": Provider.ANTHROPIC,
}
_DIALECT_PROVIDERS = {
    Dialect.MESSAGES: Provider.ANTHROPIC,
    Dialect.CONVERSE: Provider.BEDROCK,
    Dialect.OPENAI_CHAT: Provider.OPENAI,
    Dialect.OPENAI_RESPONSES: Provider.OPENAI,
    Dialect.GEMINI: Provider.GEMINI,
}
_PROMPT_FIELDS = ("messages", "input", "contents", "systemInstruction", "system_instruction")
_NO_REPLY = Reply({}, None, None, None)
_FAILED = 500


def make_exchange(
    *,
    request: Fields | None,
    reply: Reply | None,
    url: str | None = None,
    headers: Any = None,
    provider: Provider | None = None,
    status: int | None = None,
) -> Exchange:
    """Work out provider, model and betas. Times, place and workspace are the caller's to set."""
    reply = reply or _NO_REPLY
    provider = provider or (url and endpoint_provider(url)) or _body_provider(request, reply)
    if status is None and reply.usage is None and reply.fields.get("error"):
        # Whatever its status was, the request must not count as served.
        status = _FAILED
    return Exchange(
        provider=provider,
        model=_model(provider, request, reply, url),
        url=url and url.partition("?")[0],
        betas=_betas(headers) if headers else (),
        status=status,
        request=request,
        response=reply.fields or None,
        usage=reply.usage,
        stop_reason=reply.stop_reason,
    )


def exchange_from_record(record: Fields) -> Exchange | None:
    """Read one line of the log format. None for a call that used no cache and cost nothing."""
    request, response = request_body(record.get("request")), record.get("response")
    if request is None and response is None:
        raise RecordError("the line has neither `request` nor `response`")
    if not isinstance(response, dict | list | str | bytes | None):
        raise RecordError("`response` is neither a JSON body nor the text of a stream")
    url = text_at(record, "url") or None
    if url and _FREE_ENDPOINT.search(url):
        return None
    exchange = make_exchange(
        request=request,
        reply=None if response is None else read_response(response),
        url=url,
        headers=record.get("headers"),
        provider=_PROVIDER_NAMES.get(text_at(record, "provider").strip().lower()),
        status=_status(record.get("status")),
    )
    if request is None and exchange.usage is None:
        if exchange.status is not None and exchange.status >= 400:
            return None
        raise RecordError("there is no request, and the response has no usage")
    exchange.start_s = parse_time_s(record.get("time"))
    exchange.first_token_s = parse_time_s(record.get("first_token_time"))
    exchange.workspace = text_at(record, "workspace")
    exchange.conversation = text_at(record, "conversation") or None
    return exchange


def request_body(value: Any) -> Fields | None:
    """A request's body, parsed or still as text."""
    if isinstance(value, str | bytes):
        try:
            value = parse_json(value) if value else None
        except RecordError as error:
            raise RecordError(f"the request's body is {error}") from None
    if not isinstance(value, dict | None):
        raise RecordError("the request's body is not a JSON object")
    return value


def holds_prompt(request: Fields) -> bool:
    return any(name in request for name in _PROMPT_FIELDS)


@lru_cache(maxsize=256)
def endpoint_provider(url: str) -> Provider | None:
    """Whose API has this path, on any host. None for a path that takes no prompt."""
    path = unquote(url.partition("?")[0]).lower().rstrip("/")
    for provider, ending in _ENDPOINTS.items():
        if re.search(f"(?:{ending})$", path):
            return provider
    return None


def _body_provider(request: Fields | None, reply: Reply) -> Provider:
    if request is not None and text_at(request, "anthropic_version").startswith("bedrock"):
        return Provider.BEDROCK
    fields = reply.fields
    usage = fields.get("usage") or fields.get("usageMetadata") or fields.get("usage_metadata")
    for name, provider in _USAGE_FIELD_PROVIDERS.items():
        if isinstance(usage, dict) and name in usage:
            return provider
    if request is not None:
        return _DIALECT_PROVIDERS[detect_dialect(request, None)]
    return Provider.OPENAI if (reply.model or "").startswith("gpt") else Provider.ANTHROPIC


def _model(provider: Provider, request: Fields | None, reply: Reply, url: str | None) -> str:
    asked = (text_at(request, "model") or text_at(request, "modelId")) if request else ""
    if url and (match := _URL_MODEL.search(url)):
        asked = unquote(match[1] or match[2])
    # Bedrock's id tells regional from global prices, unless it is a profile that names no model.
    if provider is Provider.BEDROCK and "." in asked:
        return asked
    return (reply.model or asked).removeprefix("models/") or "unknown"


def _betas(headers: Any) -> tuple[str, ...]:
    names = {name.strip() for name in header(headers, "anthropic-beta").split(",")}
    return tuple(sorted(names - {""}))


def _status(value: Any) -> int | None:
    try:
        # Browsers record 0 for a request that got no answer.
        return int(value) or _FAILED
    except (TypeError, ValueError, OverflowError):
        # A word such as "ok". The usage, or the error, tells as much.
        return None
