"""Reading a request's body, and writing JSON and errors."""

import logging
import secrets
from typing import Any

import msgspec
from starlette.responses import Response

from warmfront.apis.api import Api
from warmfront.apis.errors import ApiError
from warmfront.prompt.jsontext import encode

logger = logging.getLogger("warmfront.requests")

SPARE_BRACKETS = 100_000


def parse_body(raw: bytes, context_tokens: int) -> dict[str, Any]:
    # A million tiny blocks fit in the body limit, and would take seconds to refuse once parsed.
    most = SPARE_BRACKETS + context_tokens
    if len(raw) > most and raw.count(b"{") + raw.count(b"[") > most:
        message = f"prompt is too long: the request has more than {most} opening brackets"
        raise ApiError(400, message, code="context_length_exceeded")
    try:
        body = msgspec.json.decode(raw.removeprefix(b"\xef\xbb\xbf"))
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"The request body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise ApiError(400, "The request body must be a JSON object.")
    return body


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def json_response(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    headers = {"request-id": new_id("req_"), **(headers or {})}
    return Response(encode(value), status, headers, "application/json")


def error_response(api: Api, error: ApiError) -> Response:
    # The message may quote the request, so it stays out of the log.
    logger.info("refused status=%d type=%s", error.status, error.type)
    headers = {"request-id": new_id("req_")}
    if error.status == 408:
        headers["connection"] = "close"
    if error.status == 529:
        headers["retry-after"] = "1"
    body = api.error_body(error) | {"request_id": headers["request-id"]}
    return json_response(body, error.status, headers)
