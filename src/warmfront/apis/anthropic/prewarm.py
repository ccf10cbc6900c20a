"""Requests with `max_tokens: 0`, which write or renew entries and generate nothing."""

from warmfront.apis.errors import ApiError
from warmfront.apis.fields import object_at
from warmfront.prompt.jsontext import Fields


def ping_body(body: Fields) -> Fields:
    return {**{key: value for key, value in body.items() if key != "stream"}, "max_tokens": 0}


def prewarm_clash(body: Fields) -> str | None:
    """The field that cannot go with `max_tokens: 0`, if there is one."""
    if body.get("stream"):
        return "stream"
    if object_at(body, "thinking").get("type") == "enabled":
        return "thinking"
    if object_at(body, "output_config").get("format") is not None:
        return "output_config.format"
    return "tool_choice" if object_at(body, "tool_choice").get("type") in ("any", "tool") else None


def check_for_a_stateless_server(body: Fields) -> None:
    """Refuse a thread, and a request that cannot only warm the cache though it asks to."""
    if body.get("thread"):
        # On this code the SDK's tool runner goes on without a thread.
        message = "thread: this server keeps no threads. Send the whole conversation."
        raise ApiError(400, message, code="thread_unsupported_request")
    if body.get("max_tokens") == 0 and (clash := prewarm_clash(body)):
        raise ApiError(400, f"max_tokens: 0 only warms the cache, and cannot go with this {clash}")
