"""An HTTP error, before a wire format gives it a body, and the ways in which a 200 can fail."""

from enum import StrEnum

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    504: "timeout_error",
    529: "overloaded_error",
}


class Failure(StrEnum):
    """What is wrong with a response, whatever its status was."""

    ERROR = "error"
    """It holds an error object or event."""
    CUT = "cut"
    """It stops before its end."""
    WEB_PAGE = "web_page"
    """Something other than the model answered, such as a login page."""


class ApiError(Exception):
    def __init__(self, status: int, message: str, *, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.type = _TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
        self.code = code
        """A finer name for the error, where an SDK acts on one."""
