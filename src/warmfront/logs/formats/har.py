"""HAR files, as browsers and proxies export them."""

from collections.abc import Iterable

from warmfront.apis.exchange import Exchange
from warmfront.apis.fields import object_at, objects_at, text_at
from warmfront.logs.formats.base import LogFormat
from warmfront.logs.formats.recorded import as_bytes, from_base64, is_model_call, recorded_exchange
from warmfront.logs.values import header, parse_json, parse_time_s
from warmfront.prompt.jsontext import Fields

_PHASES_BEFORE_RESPONSE = ("blocked", "dns", "connect", "send", "wait")


class Har(LogFormat):
    name = "a HAR file"

    def recognises(self, record: Fields) -> bool:
        return "entries" in object_at(record, "log")

    def read(self, record: Fields, line: int) -> Iterable[Exchange]:
        return self.each(objects_at(record["log"], "entries"), _exchange)


def _exchange(entry: Fields) -> Exchange | None:
    """None for a call to anything but a model."""
    request, response = object_at(entry, "request"), object_at(entry, "response")
    url = text_at(request, "url")
    if not is_model_call(request, url):
        return None
    start_s = parse_time_s(entry.get("startedDateTime"))
    phases_ms = map(object_at(entry, "timings").get, _PHASES_BEFORE_RESPONSE)
    # A phase that does not apply is -1.
    waited_s = sum(ms for ms in phases_ms if isinstance(ms, int | float) and ms > 0) / 1000
    return recorded_exchange(
        {
            "time": start_s,
            "first_token_time": start_s + waited_s if start_s and waited_s else None,
            "method": text_at(request, "method").strip(),
            "url": url,
            "headers": request.get("headers"),
            "status": response.get("status"),
        },
        _har_body(object_at(request, "postData")),
        _har_body(object_at(response, "content")),
        header(response.get("headers"), "content-encoding"),
    )


def _har_body(content: Fields) -> bytes:
    text = text_at(content, "text")
    if content.get("encoding") != "base64":
        return as_bytes(text)
    # Polly.js keeps a list of the chunks.
    chunks = parse_json(text) if text.startswith("[") else [text]
    return b"".join(map(from_base64, chunks))
