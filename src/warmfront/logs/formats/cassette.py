"""The cassettes of vcrpy, Ruby's VCR and their ports."""

import json
from collections.abc import Iterable
from typing import Any

from warmfront.apis.exchange import Exchange
from warmfront.apis.fields import object_at, objects_at, text_at
from warmfront.logs.formats.base import LogFormat
from warmfront.logs.formats.recorded import as_bytes, from_base64, is_model_call, recorded_exchange
from warmfront.logs.values import header
from warmfront.prompt.jsontext import Fields


class Cassette(LogFormat):
    name = "a VCR cassette"

    def recognises(self, record: Fields) -> bool:
        return "interactions" in record or "http_interactions" in record

    def read(self, record: Fields, line: int) -> Iterable[Exchange]:
        entries = objects_at(record, "interactions") or objects_at(record, "http_interactions")
        return self.each(entries, _exchange)


def _exchange(interaction: Fields) -> Exchange | None:
    """None for a call to anything but a model."""
    request, response = object_at(interaction, "request"), object_at(interaction, "response")
    url = text_at(request, "uri") or text_at(request, "url")
    if not is_model_call(request, url):
        return None
    status = response.get("status") or response.get("status_code") or response.get("code")
    date = header(response.get("headers"), "date")
    return recorded_exchange(
        {
            # Scrubbers put a word in place of the date.
            "time": date if date.endswith("GMT") else interaction.get("recorded_at"),
            "method": text_at(request, "method").strip(),
            "url": url,
            "headers": request.get("headers"),
            "status": status.get("code") if isinstance(status, dict) else _code(status),
        },
        _cassette_body(request),
        _cassette_body(response),
        header(response.get("headers"), "content-encoding"),
    )


def _cassette_body(message: Fields) -> bytes:
    if message.get("parsed_body") is not None:
        return json.dumps(message["parsed_body"], default=str, skipkeys=True).encode()
    body = message.get("body") or message.get("content")
    if not isinstance(body, dict):
        return as_bytes(body)
    if body.get("base64_string"):
        return from_base64(body["base64_string"])
    if "string" in body or "encoding" in body:
        return as_bytes(body.get("string"))
    return _cassette_body({"parsed_body": body})


def _code(status: Any) -> Any:
    """go-vcr writes `200 OK`."""
    return status.partition(" ")[0] if isinstance(status, str) else status
