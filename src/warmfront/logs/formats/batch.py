"""The results of Anthropic's and OpenAI's batches. Only the envelope says that they cost half."""

from collections.abc import Iterable

from warmfront.apis.exchange import Exchange, make_exchange
from warmfront.apis.fields import RecordError, object_at
from warmfront.apis.reader import read_response
from warmfront.diagnosis.results import Unjudged
from warmfront.logs.formats.base import LogFormat, placed
from warmfront.logs.values import parse_time_s
from warmfront.prompt.jsontext import Fields


class BatchResults(LogFormat):
    name = "batch results"

    def recognises(self, record: Fields) -> bool:
        """A line of warmfront's own may have a `custom_id` too."""
        if "custom_id" not in record or "request" in record:
            return False
        response = record.get("response")
        return response is None or (isinstance(response, dict) and "status_code" in response)

    def read(self, record: Fields, line: int) -> Iterable[Exchange]:
        self.is_companion |= "params" in record or "body" in record
        body = object_at(object_at(record, "result"), "message")
        body = body or object_at(object_at(record, "response"), "body")
        if not body or body.get("error") or body.get("object") == "list":
            # A line of the batch's input, a failure or an embedding.
            return ()
        exchange = make_exchange(None, read_response(body))
        if (bill := exchange.bill) is None:
            raise RecordError("a result with no usage, so it is left out")
        exchange.bill = bill._replace(terms=bill.terms._replace(service_tier="batch"))
        exchange.start_s = parse_time_s(body.get("created") or body.get("created_at"))
        exchange.record_id, exchange.unjudged = exchange.response_id, Unjudged.BATCH
        return placed(exchange, line)
