"""The API's errors."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from warmfront.prompt.model import dotted

_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    404: "not_found_error",
    405: "invalid_request_error",
    413: "request_too_large",
    500: "api_error",
    529: "overloaded_error",
}

Fields = TypeVar("Fields", bound=BaseModel)


class ApiError(Exception):
    def __init__(self, status: int, message: str, *, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.type = _TYPES[status]
        self.code = code
        """A finer name for the error, where an SDK acts on one."""


def validated(fields: type[Fields], body: Mapping[str, Any]) -> Fields:
    """Check a body's fields, and word the first fault as the API does. Null counts as absent."""
    try:
        present = {name: value for name, value in body.items() if value is not None}
        return fields.model_validate(present, strict=True)
    except ValidationError as error:
        fault = error.errors(include_input=False)[0]
        raise ApiError(400, f"{dotted(fault['loc'])}: {fault['msg']}") from None
