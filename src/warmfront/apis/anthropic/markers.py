"""The `cache_control` marker, which Claude takes in the Messages dialect and through routers."""

from collections.abc import Sequence

from warmfront.apis.parts import Part, edited, with_field
from warmfront.prompt.jsontext import Fields, Json
from warmfront.prompt.model import FIVE_MINUTES_S, ONE_HOUR_S, JsonPath, Marker, Prompt, dotted

TTLS_S = {"5m": FIVE_MINUTES_S, "1h": ONE_HOUR_S}
TTL_NAMES = {seconds: name for name, seconds in TTLS_S.items()}


def add_marker(body: Fields, block_path: JsonPath, ttl_s: int) -> Json:
    return with_field(body, block_path, {"cache_control": spelled("ephemeral", ttl_s)}, "text")


def spelled(kind: str, ttl_s: int) -> Fields:
    """A default lifetime goes unstated, since not every model takes the field."""
    return {"type": kind, "ttl": "1h"} if ttl_s == ONE_HOUR_S else {"type": kind}


def lengthen(body: Fields, markers: Sequence[Marker]) -> Json:
    """A copy in which these markers of the client's last an hour. A `cachePoint` is alike."""
    for marker in markers:
        body = edited(body, _find(body, marker.path)[0], lambda control: {**control, "ttl": "1h"})
    return body


def pin_top_level(body: Fields, prompt: Prompt) -> Fields:
    """A copy with the request's own marker on its block, where it stays as more is added."""
    if "cache_control" not in body:
        return body
    body = {key: value for key, value in body.items() if key != "cache_control"}
    for marker in prompt.markers:
        if marker.path == ("cache_control",):
            body = add_marker(body, prompt.blocks[marker.block].path, marker.ttl_s)
    return body


def last_global_marker(body: Fields, markers: Sequence[Marker]) -> int:
    """Its block, or -1. The API refuses a marker of narrower scope before it."""
    own = (marker for marker in reversed(markers) if marker.path[-1:] == ("cache_control",))
    return next((each.block for each in own if "scope" in _find(body, each.path)[1]), -1)


def _find(body: Fields, path: JsonPath) -> tuple[JsonPath, Fields]:
    """Where a marker is written, which may be on its block's last child, and what it says."""
    holder: Json = body
    for step in path[:-1]:
        holder = holder[step]
    if holder.get(path[-1]) is not None:
        return path, holder[path[-1]]
    inner: JsonPath = ("content",) if holder.get("content") else ("source", "content")
    for step in inner:
        holder = holder[step]
    return (*path[:-1], *inner, len(holder) - 1, path[-1]), holder[-1][path[-1]]


def mark_block(part: Part, control: Json, block_path: JsonPath) -> None:
    """Apply a block's `cache_control` field, if it has one, to the part's latest block."""
    if control is not None:
        path = (*block_path, "cache_control")
        if (ttl_s := _ttl_s(part, control, path)) is not None:
            part.mark(ttl_s, path)


def mark_top_level(whole: Part, control: Json) -> None:
    """Apply the request's own `cache_control` to the last block that may carry one."""
    ttl_s = None if control is None else _ttl_s(whole, control, ("cache_control",))
    if ttl_s is None:
        return
    whole.slots += 1
    blocks, markers = whole.blocks, whole.markers
    target = next((i for i in reversed(range(len(blocks))) if blocks[i].markable), None)
    if target is None:
        return
    if not markers or markers[-1].block < target:
        markers.append(Marker(target, ttl_s, ("cache_control",)))
    elif markers[-1].ttl_s != ttl_s:
        whole.fault(
            f"Top-level cache_control has ttl='{TTL_NAMES[ttl_s]}' but the target block "
            f"already has cache_control with ttl='{TTL_NAMES.get(markers[-1].ttl_s)}'. "
            "When both are specified on the same block, they must have matching TTLs."
        )


def _known_keys(control: Fields) -> set[str]:
    """Claude Code's `scope` needs a beta header, which only whoever has the headers can check."""
    return {"type", "ttl", "scope"} if control.get("scope") == "global" else {"type", "ttl"}


def _ttl_s(part: Part, control: Json, path: JsonPath) -> int | None:
    if not isinstance(control, dict):
        fault = ": Input should be a valid dictionary"
    elif "type" not in control:
        fault = ".type: Field required"
    elif control["type"] != "ephemeral":
        fault = ".type: Input should be 'ephemeral'"
    elif extra := sorted(control.keys() - _known_keys(control)):
        fault = f".ephemeral.{extra[0]}: Extra inputs are not permitted"
    elif control.get("ttl", "5m") not in tuple(TTLS_S):
        fault = ".ephemeral.ttl: Input should be '5m' or '1h'"
    else:
        return TTLS_S[control.get("ttl", "5m")]
    part.fault(dotted(path) + fault)
    return None
