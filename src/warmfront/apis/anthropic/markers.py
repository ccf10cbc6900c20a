"""The `cache_control` marker, which Claude takes in the Messages dialect and through routers."""

from warmfront.apis.parts import Part, with_field
from warmfront.prompt.jsontext import Fields, Json
from warmfront.prompt.model import FIVE_MINUTES_S, ONE_HOUR_S, JsonPath, Marker, dotted

TTLS_S = {"5m": FIVE_MINUTES_S, "1h": ONE_HOUR_S}
TTL_NAMES = {seconds: name for name, seconds in TTLS_S.items()}


def add_marker(body: Fields, block_path: JsonPath, ttl_s: int) -> Json:
    return with_field(body, block_path, {"cache_control": spelled("ephemeral", ttl_s)}, "text")


def spelled(kind: str, ttl_s: int) -> Fields:
    """A default lifetime goes unstated, since not every model takes the field."""
    return {"type": kind, "ttl": "1h"} if ttl_s == ONE_HOUR_S else {"type": kind}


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


def _ttl_s(part: Part, control: Json, path: JsonPath) -> int | None:
    if not isinstance(control, dict):
        fault = ": Input should be a valid dictionary"
    elif "type" not in control:
        fault = ".type: Field required"
    elif control["type"] != "ephemeral":
        fault = ".type: Input should be 'ephemeral'"
    elif extra := sorted(control.keys() - {"type", "ttl"}):
        fault = f".ephemeral.{extra[0]}: Extra inputs are not permitted"
    elif control.get("ttl", "5m") not in tuple(TTLS_S):
        fault = ".ephemeral.ttl: Input should be '5m' or '1h'"
    else:
        return TTLS_S[control.get("ttl", "5m")]
    part.fault(dotted(path) + fault)
    return None
