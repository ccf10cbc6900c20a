"""Which header holds the key that a caller presents to one of our servers."""

from starlette.datastructures import Headers


def presented_key(headers: Headers) -> str:
    """The key in `x-api-key`, or else the bearer token. It is empty if there is neither."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return (headers.get("x-api-key") or (token if scheme.lower() == "bearer" else "")).strip()
