"""Amazon Bedrock's model invocation logs."""

from collections.abc import Callable

from warmfront.apis.exchange import Exchange, Provider
from warmfront.apis.reader import Reply, read_response
from warmfront.logs.counting import count_usage
from warmfront.logs.exchanges import holds_prompt, make_exchange, request_body
from warmfront.logs.values import Fields, object_at, parse_time_s, text_at

BodyFinder = Callable[[str], bytes | None]
"""Gives the local copy of a body that Bedrock moved to S3, if the user named its folder."""


def is_invocation(record: Fields) -> bool:
    return record.get("schemaType") == "ModelInvocationLog" or (
        "modelId" in record and "operation" in record
    )


def exchange_from_invocation(record: Fields, find_body: BodyFinder) -> Exchange | None:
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
    exchange = make_exchange(
        request=request,
        reply=reply,
        url=f"/model/{model}/{action}",
        provider=Provider.BEDROCK,
        status=status,
    )
    exchange.start_s = parse_time_s(record.get("timestamp"))
    exchange.workspace = f"{text_at(record, 'accountId')}/{text_at(record, 'region')}"
    return exchange


def _with_logged_counts(reply: Reply, counts: Fields) -> Reply:
    """The body's usage also splits writes by lifetime, but a stream's may leave the cache out."""
    logged, usage = count_usage(counts), reply.usage
    if logged is None:
        return reply
    if usage is not None and usage.read_tokens + usage.written_tokens >= (
        logged.read_tokens + logged.written_tokens
    ):
        return reply
    return reply._replace(usage=logged)


def _status(error_code: str) -> int:
    if not error_code:
        return 200
    return 429 if error_code.startswith("Throttling") else 400
