"""warmfront's own format: JSON Lines, one exchange a line."""

from collections.abc import Iterable
from typing import Any

from warmfront.apis.api import Provider
from warmfront.apis.exchange import UNKNOWN_MODEL, Exchange, make_exchange, named_provider
from warmfront.apis.fields import RecordError, text_at
from warmfront.apis.gemini.caches import changed_cache
from warmfront.apis.reader import read_response
from warmfront.apis.table import counts_tokens
from warmfront.cache.servers import named_server
from warmfront.diagnosis.results import Unjudged
from warmfront.logs.formats.base import LogFormat, placed
from warmfront.logs.values import header, parse_json, parse_time_s
from warmfront.prompt.jsontext import Fields

_FAILED = 500
_BODIES = (dict, list, str, bytes)


class Native(LogFormat):
    name = "warmfront's JSON Lines"

    def recognises(self, record: Fields) -> bool:
        return "request" in record or "response" in record or record.get("method") == "DELETE"

    def read(self, record: Fields, line: int) -> Iterable[Exchange]:
        return placed(exchange_from_record(record), line)


def exchange_from_record(record: Fields, start_s: float | None = None) -> Exchange | None:
    """None for a call that only counts tokens. `start_s` is its time, if that has been read."""
    get = record.get
    request, response = get("request"), get("response")
    request = request if request is None else request_body(request)
    url = text_at(record, "url") if "url" in record else None
    method = (text_at(record, "method").upper() if "method" in record else "") or "POST"
    changes_cache = url and changed_cache(method, url)
    if request is None and response is None and not changes_cache:
        raise RecordError("the line has neither `request` nor `response`")
    if not (response is None or isinstance(response, _BODIES)):
        raise RecordError("`response` is neither a JSON body nor the text of a stream")
    name = text_at(record, "provider")
    if (provider := named_provider(name)) is None:
        provider = named_provider(name := name.strip().lower())
    if url and counts_tokens(url):
        return None
    exchange = make_exchange(
        request,
        None if response is None else read_response(response),
        url=url or None,
        betas=header(record["headers"], "anthropic-beta") if "headers" in record else "",
        provider=Provider.OPENAI if name == "azure" else provider,
        method=method,
        status=_status(record["status"]) if "status" in record else None,
    )
    if exchange.bill is None and not changes_cache and (exchange.status or 0) < 400:
        if response is not None:
            exchange.unjudged = Unjudged.NO_USAGE
        if request is None and not (
            exchange.failure or exchange.response_id or _is_named(exchange)
        ):
            raise RecordError("there is no request, and the response has no usage")
    if provider is None:
        exchange.platform = named_server(name) or exchange.platform or name
    exchange.start_s = parse_time_s(get("time")) if start_s is None else start_s
    if "first_token_time" in record:
        exchange.first_token_s = parse_time_s(record["first_token_time"])
    if "workspace" in record:
        exchange.workspace = text_at(record, "workspace")
    exchange.conversation = text_at(record, "conversation") or None
    return exchange


def _is_named(exchange: Exchange) -> bool:
    return exchange.model != UNKNOWN_MODEL


def request_body(value: Any) -> Fields | None:
    """A request's body, parsed or still as text."""
    if isinstance(value, (str, bytes)):
        try:
            value = parse_json(value) if value else None
        except RecordError as error:
            raise RecordError(f"the request's body is {error}") from None
    if value is not None and not isinstance(value, dict):
        raise RecordError("the request's body is not a JSON object")
    return value


def _status(value: Any) -> int | None:
    try:
        # Browsers record 0 for a request that got no answer.
        return int(value) or _FAILED
    except (TypeError, ValueError, OverflowError):
        # A word such as "ok". The usage, or the error, tells as much.
        return None
