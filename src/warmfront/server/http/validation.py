"""Checks a request's fields."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from warmfront.apis.errors import ApiError
from warmfront.prompt.model import dotted

Fields = TypeVar("Fields", bound=BaseModel)


def validated(fields: type[Fields], body: Mapping[str, Any]) -> Fields:
    """Check a body's fields, and word the first fault as the API does. Null counts as absent."""
    try:
        present = {name: value for name, value in body.items() if value is not None}
        return fields.model_validate(present, strict=True)
    except ValidationError as error:
        fault = error.errors(include_input=False)[0]
        raise ApiError(400, f"{dotted(fault['loc'])}: {fault['msg']}") from None
