"""Amazon Bedrock's model invocation logs."""

from collections.abc import Callable, Iterable

from warmfront.apis.converse.bill import read_bill
from warmfront.apis.exchange import Exchange, make_exchange
from warmfront.apis.fields import object_at, objects_at, text_at
from warmfront.apis.reader import Response, read_response
from warmfront.apis.table import holds_prompt
from warmfront.logs.formats.base import LogFormat, placed
from warmfront.logs.formats.native import request_body
from warmfront.logs.values import parse_json, parse_time_s
from warmfront.prompt.jsontext import Fields


class BedrockLog(LogFormat):
    name = "a Bedrock invocation log"

    def recognises(self, record: Fields) -> bool:
        return _is_invocation(record) or bool(_cloudwatch_events(record))

    def read(self, record: Fields, line: int) -> Iterable[Exchange]:
        if _is_invocation(record):
            return placed(_exchange(record, self.origin.find_body), line)
        return self.each(_cloudwatch_events(record), self._from_event)

    def _from_event(self, event: Fields) -> Exchange | None:
        # Bedrock also writes a sentence to the log group, to test its permissions.
        message = text_at(event, "message")
        record = parse_json(message) if message.startswith("{") else {}
        return _exchange(record, self.origin.find_body) if _is_invocation(record) else None


def _cloudwatch_events(record: Fields) -> list[Fields]:
    return objects_at(record, "logEvents") or objects_at(record, "events")


def _is_invocation(record: Fields) -> bool:
    return record.get("schemaType") == "ModelInvocationLog" or (
        "modelId" in record and "operation" in record
    )


def _exchange(record: Fields, find_body: Callable[[str], bytes | None]) -> Exchange | None:
    """None for a call that takes no chat prompt, such as an embedding."""
    sent, answered = object_at(record, "input"), object_at(record, "output")
    model, operation = text_at(record, "modelId"), text_at(record, "operation")
    request = request_body(sent.get("inputBodyJson") or find_body(text_at(sent, "inputBodyS3Path")))
    if "embed" in model or operation == "CountTokens" or (request and not holds_prompt(request)):
        return None
    body = answered.get("outputBodyJson") or find_body(text_at(answered, "outputBodyS3Path"))
    reply = read_response(body if isinstance(body, dict | list | str | bytes) else {})
    status = _status(text_at(record, "errorCode"))
    if status == 200:
        reply = _with_logged_counts(reply, {**sent, **answered})
    if request is None and reply.usage is None:
        return None
    action = "converse" if operation.startswith("Converse") else "invoke"
    exchange = make_exchange(request, reply, url=f"/model/{model}/{action}", status=status)
    exchange.start_s = parse_time_s(record.get("timestamp"))
    exchange.workspace = f"{text_at(record, 'accountId')}/{text_at(record, 'region')}"
    return exchange


def _with_logged_counts(reply: Response, counts: Fields) -> Response:
    """The body's usage also splits writes by lifetime, but a stream's may leave the cache out."""
    logged, bill = read_bill(counts), reply.bill
    if logged is None or (bill and bill.usage.cached_tokens >= logged.usage.cached_tokens):
        return reply
    return reply._replace(bill=bill._replace(usage=logged.usage) if bill else logged)


def _status(error_code: str) -> int:
    if not error_code:
        return 200
    return 429 if error_code.startswith("Throttling") else 400
