"""claude-trace's recordings of Claude Code, which hold both bodies as sent."""

from collections.abc import Iterable
from pathlib import Path

from warmfront.apis.exchange import Exchange
from warmfront.apis.fields import RecordError, object_at, objects_at, text_at
from warmfront.logs.formats.base import LogFormat, placed
from warmfront.logs.formats.native import exchange_from_record
from warmfront.logs.formats.recorded import is_model_call
from warmfront.prompt.jsontext import Fields


class ClaudeTrace(LogFormat):
    name = "a claude-trace log"

    def recognises(self, record: Fields) -> bool:
        return "logged_at" in record and "url" in object_at(record, "request")

    def read(self, record: Fields, line: int) -> Iterable[Exchange]:
        request, response = record["request"], object_at(record, "response")
        if not is_model_call(request, text_at(request, "url")):
            return ()
        if not response:
            raise RecordError("a request that got no answer, so it is left out")
        events = [event.get("data") for event in objects_at(response, "events")]
        exchange = exchange_from_record(
            {
                "time": request.get("timestamp"),
                "first_token_time": response.get("timestamp"),
                "url": request["url"],
                "headers": request.get("headers"),
                "status": response.get("status_code"),
                "request": request.get("body"),
                "response": response.get("body_raw") or events or response.get("body"),
            }
        )
        if exchange is None or (exchange.bill is None and (exchange.status or 0) >= 400):
            return ()
        exchange.client, folder = "claude-code", Path(self.origin.name).absolute().parent
        exchange.project = str(folder.parent) if folder.name == ".claude-trace" else ""
        return placed(exchange, line)
