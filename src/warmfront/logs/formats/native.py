"""warmfront's own format: JSON Lines, one exchange a line."""

from collections.abc import Iterable
from typing import Any

from warmfront.apis.api import Provider
from warmfront.apis.exchange import Exchange, make_exchange
from warmfront.apis.fields import RecordError, text_at
from warmfront.apis.reader import read_response
from warmfront.apis.table import counts_tokens
from warmfront.logs.formats.base import LogFormat, placed
from warmfront.logs.values import header, parse_json, parse_time_s
from warmfront.prompt.jsontext import Fields

_PROVIDERS = {
    **{provider.value: provider for provider in Provider},
    "aws": Provider.BEDROCK,
    "google": Provider.GEMINI,
}
_FAILED = 500


class Native(LogFormat):
    name = "warmfront's JSON Lines"

    def recognises(self, record: Fields) -> bool:
        return "request" in record or "response" in record

    def read(self, record: Fields, line: int) -> Iterable[Exchange]:
        return placed(exchange_from_record(record), line)


def exchange_from_record(record: Fields) -> Exchange | None:
    """None for a call that used no cache and cost nothing."""
    request, response = request_body(record.get("request")), record.get("response")
    if request is None and response is None:
        raise RecordError("the line has neither `request` nor `response`")
    if not isinstance(response, dict | list | str | bytes | None):
        raise RecordError("`response` is neither a JSON body nor the text of a stream")
    url, provider = text_at(record, "url") or None, text_at(record, "provider").strip().lower()
    if url and counts_tokens(url):
        return None
    exchange = make_exchange(
        request,
        None if response is None else read_response(response),
        url=url,
        betas=header(record.get("headers"), "anthropic-beta"),
        provider=Provider.OPENAI if provider == "azure" else _PROVIDERS.get(provider),
        status=_status(record.get("status")),
    )
    if request is None and exchange.bill is None:
        if exchange.status is not None and exchange.status >= 400:
            return None
        raise RecordError("there is no request, and the response has no usage")
    if provider not in _PROVIDERS:
        exchange.platform = exchange.platform or provider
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


def _status(value: Any) -> int | None:
    if value is None:
        return None
    try:
        # Browsers record 0 for a request that got no answer.
        return int(value) or _FAILED
    except (TypeError, ValueError, OverflowError):
        # A word such as "ok". The usage, or the error, tells as much.
        return None
