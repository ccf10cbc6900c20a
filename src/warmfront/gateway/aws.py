"""Bedrock, whose signature covers the body: mark before botocore signs, or sign in the proxy."""

import io
import re
import threading
from collections.abc import Iterator
from typing import Any, Unpack
from urllib.parse import urlsplit

from warmfront.apis.codings import MAX_BODY_BYTES
from warmfront.errors import InputError
from warmfront.gateway.call import Call, Send, State
from warmfront.gateway.drivers import next_io
from warmfront.gateway.pipeline import Options, open_pipeline
from warmfront.gateway.reading import is_model_call
from warmfront.gateway.wire import Headers, Request, WholeResponse, header

_SERVICE = "bedrock-runtime"
_CREDENTIAL = re.compile(r"Credential=[^/]+/\d+/([a-z0-9-]{1,32})/")
_NO_CONNECTION = ("EndpointConnectionError", "ConnectTimeoutError", "NoCredentialsError")
_SIGNATURE_HEADERS = {
    b"authorization",
    b"x-amz-content-sha256",
    b"x-amz-date",
    b"x-amz-security-token",
}


class BotocoreHook:
    """The gateway for one boto3 or botocore client of `bedrock-runtime`. Close it when done."""

    def __init__(self, client: Any, **options: Unpack[Options]) -> None:
        if client.meta.service_model.service_name != _SERVICE:
            raise InputError(f"the hook is for a client of {_SERVICE}.")
        self.pipeline = open_pipeline(**options)
        # botocore makes a call from start to end on one thread.
        self._current = threading.local()
        self._events = client.meta.events
        self._handlers = {
            f"before-call.{_SERVICE}": self._before_call,
            f"before-parse.{_SERVICE}": self._before_parse,
            f"needs-retry.{_SERVICE}": self._needs_retry,
            f"after-call-error.{_SERVICE}": self._after_error,
            f"after-call.{_SERVICE}": self._after_call,
        }
        for event, handler in self._handlers.items():
            self._events.register_first(event, handler)

    def __enter__(self) -> "BotocoreHook":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for event, handler in self._handlers.items():
            self._events.unregister(event, handler)
        self.pipeline.close()

    @property
    def _call(self) -> Call | None:
        return getattr(self._current, "call", None)

    def _before_call(self, params: dict[str, Any], **_: object) -> None:
        self._current.call = None
        url, body = urlsplit(params["url"]), params["body"]
        body = body.encode() if isinstance(body, str) else body
        fits = isinstance(body, bytes) and len(body) <= MAX_BODY_BYTES
        if fits and is_model_call(params["method"], url.path):
            origin = f"{url.scheme}://{url.netloc}"
            request = Request(origin, url.path, _raw(params["headers"]), [body])
            self._current.call = call = Call(self.pipeline, request, _no_pings)
            try:
                step = next_io(call)
            except BaseException as error:
                call.close(error)
                raise
            assert isinstance(step, Send)
            params["body"] = step.request.body

    def _needs_retry(self, response: Any, request_dict: dict[str, Any], **_: object) -> int | None:
        """botocore signs again, and waits the seconds that are returned.

        It may send again after other errors too, so those count only once it has given up.
        """
        call, http = self._call, response and response[0]
        if not call or not http or not call.suspects(http.status_code):
            return None
        call.responded(http.status_code, [])
        call.error_read(WholeResponse(http.status_code, [], http.content))
        if isinstance(step := next_io(call), Send):
            request_dict["body"] = step.request.body
            return 0
        return None

    def _before_parse(
        self, response_dict: dict[str, Any], operation_model: Any, **_: object
    ) -> None:
        if (call := self._call) is None or response_dict["status_code"] >= 300:
            return
        # urllib3 has undone any coding, so the headers would mislead.
        call.responded(response_dict["status_code"], [])
        body = response_dict["body"]
        if operation_model.has_event_stream_output:
            response_dict["body"], self._current.call = _WatchedEvents(body, call), None
        elif isinstance(body, bytes):
            call.feed(body)
        else:
            call.feed(whole := body.read())
            response_dict["body"] = type(body)(io.BytesIO(whole), len(whole))

    def _after_call(self, http_response: Any, **_: object) -> None:
        if call := self._call:
            if call.state is State.SENT:
                call.responded(http_response.status_code, [])
            call.close()
        self._current.call = None

    def _after_error(self, exception: Exception, **_: object) -> None:
        if call := self._call:
            if type(exception).__name__ in _NO_CONNECTION:
                call.unreachable()
            call.close(exception)
        self._current.call = None


class _WatchedEvents:
    """What botocore's `EventStream` uses of a urllib3 response."""

    def __init__(self, raw: Any, call: Call) -> None:
        self._raw, self._call = raw, call
        # Bedrock sends its headers once the model has begun, and the stream may be read late.
        call.answering()

    def stream(self) -> Iterator[bytes]:
        with self._call:
            for chunk in self._raw.stream():
                self._call.feed(chunk)
                yield chunk

    def close(self) -> None:
        self._call.close(GeneratorExit())
        self._raw.close()


class SigningError(OSError):
    """The profile's credentials could not be renewed."""


class Signer:
    """Signs requests with the credentials of one of the user's AWS profiles."""

    def __init__(self, profile: str) -> None:
        try:
            from botocore.auth import SigV4Auth
            from botocore.awsrequest import AWSRequest
            from botocore.exceptions import BotoCoreError
            from botocore.session import Session
        except ModuleNotFoundError:
            raise InputError("signing needs botocore: pip install 'warmfront[aws]'") from None
        self._auth, self._request = SigV4Auth, AWSRequest
        try:
            session = Session(profile=profile)
            self.region: str | None = session.get_config_variable("region")
            self._session = session
            self._credentials = session.get_credentials()
        except BotoCoreError as error:
            raise InputError(f"AWS: {error}") from None
        if self._credentials is None:
            raise InputError(f"the AWS profile {profile} has no credentials.")

    def regions(self) -> list[str]:
        """All that botocore knows, by a service that every region has."""
        return list(self._session.get_available_regions("sts"))

    def signed(self, request: Request, region: str) -> Request:
        """It may wait for credentials to be renewed."""
        covered = {
            name.decode(): value.decode("latin-1")
            for name, value in request.headers
            if name.lower() == b"content-type" or name.lower().startswith((b"x-amz-", b"x-amzn-"))
        }
        aws = self._request(request.method, request.origin + request.target, covered, request.body)
        try:
            self._auth(self._credentials.get_frozen_credentials(), "bedrock", region).add_auth(aws)
        except Exception as error:
            raise SigningError(f"cannot sign with the AWS profile: {error}") from error
        proof = [field for field in _raw(aws.headers) if field[0].lower() in _SIGNATURE_HEADERS]
        return request._replace(headers=[*request.headers, *proof])


def signed_region(headers: Headers) -> str:
    """The region that the client signed for. Empty if it did not sign."""
    match = _CREDENTIAL.search(header(headers, b"authorization"))
    return match[1] if match else ""


def unsigned(headers: Headers) -> Headers:
    return [field for field in headers if field[0].lower() not in _SIGNATURE_HEADERS]


def _raw(headers: Any) -> Headers:
    return [(name.encode(), str(value).encode()) for name, value in headers.items()]


def _no_pings(request: Request, timeout_s: float) -> WholeResponse:
    raise NotImplementedError("Bedrock takes no request without an answer")
