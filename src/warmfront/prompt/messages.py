"""The Anthropic Messages dialect."""

from collections.abc import Iterator, Mapping
from typing import Any

from warmfront.prompt.jsontext import Json
from warmfront.prompt.model import (
    FIVE_MINUTES_S,
    ONE_HOUR_S,
    Block,
    Dialect,
    JsonPath,
    Marker,
    Prompt,
    PromptError,
    Setting,
    Tier,
    dotted,
    make_block,
)

TTLS_S = {"5m": FIVE_MINUTES_S, "1h": ONE_HOUR_S}
TTL_NAMES = {seconds: name for name, seconds in TTLS_S.items()}
ATTRIBUTION_PREFIX = "x-anthropic-billing-header:"

_ROLES = ("user", "assistant", "system")
_UNMARKABLE_KINDS = frozenset({"thinking", "redacted_thinking", "fallback", "mcp_tool_listing"})


def parse_messages(body: Mapping[str, Any]) -> Prompt:
    """Read a request. A wrong shape raises `PromptError`; a wrong marker is listed in `faults`."""
    reader = _Reader()
    for index, tool in enumerate(_objects(body.get("tools"), ("tools",))):
        reader.add_tool(tool, ("tools", index))
    for index, (path, raw) in enumerate(_content(body.get("system"), ("system",))):
        if index > 0 or not str(raw.get("text")).startswith(ATTRIBUTION_PREFIX):
            reader.add_content(Tier.SYSTEM, "system", raw, path)
    if body.get("messages") is None:
        raise PromptError("messages: Field required")
    for index, message in enumerate(_objects(body["messages"], ("messages",))):
        role = message.get("role")
        if role not in _ROLES:
            raise PromptError(
                f"messages.{index}.role: Input should be 'user', 'assistant' or 'system'"
            )
        if message.get("content") is None:
            raise PromptError(f"messages.{index}.content: Field required")
        for path, raw in _content(message["content"], ("messages", index, "content")):
            reader.add_content(Tier.MESSAGES, role, raw, path)
    reader.add_top_level_marker(body.get("cache_control"))
    return Prompt(
        Dialect.MESSAGES,
        str(body.get("model") or ""),
        tuple(reader.blocks),
        tuple(reader.markers),
        tuple(_settings(body, reader.has_image)),
        reader.marker_slots,
        tuple(reader.faults),
    )


class _Reader:
    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self.markers: list[Marker] = []
        self.faults: list[str] = []
        self.marker_slots = 0
        self.has_image = False

    def add_tool(self, raw: dict[str, Any], path: JsonPath) -> None:
        if raw.get("defer_loading"):
            if raw.get("cache_control") is not None:
                self.faults.append(
                    f"{dotted(path)}: cache_control cannot be set for tools with defer_loading"
                )
            return
        content = _canonical(raw)
        if content.get("type") == "custom":
            del content["type"]
        self.blocks.append(make_block(Tier.TOOLS, "tools", "tool", path, content, markable=True))
        self._mark(raw.get("cache_control"), path)

    def add_content(self, tier: Tier, role: str, raw: dict[str, Any], path: JsonPath) -> None:
        kind = raw.get("type")
        if not isinstance(kind, str):
            raise PromptError(f"{dotted(path)}.type: Field required")
        if kind == "text" and not isinstance(raw.get("text"), str):
            raise PromptError(f"{dotted(path)}.text: Input should be a valid string")
        content, control = _canonical(raw), raw.get("cache_control")
        if kind == "tool_result":
            if not content.get("is_error"):
                content.pop("is_error", None)
            control = self._lift_marker(content, (*path, "content"), control, "tool_result")
        elif kind == "document" and _holds_blocks(content.get("source")):
            content["source"] = source = dict(content["source"])
            control = self._lift_marker(source, (*path, "source", "content"), control, "document")
        self.has_image |= kind == "image"
        empty = kind == "text" and not raw["text"]
        markable = not empty and kind not in _UNMARKABLE_KINDS
        self.blocks.append(make_block(tier, role, kind, path, content, markable=markable))
        if markable or control is None:
            self._mark(control, path)
        elif empty:
            self.faults.append(
                f"{dotted(path)}.text: cache_control cannot be set for empty text blocks"
            )
        else:
            self.faults.append(
                f"{dotted(path)}.{kind}.cache_control: Extra inputs are not permitted"
            )

    def add_top_level_marker(self, control: Json) -> None:
        ttl_s = None if control is None else self._ttl_s(control, ("cache_control",))
        if ttl_s is None:
            return
        self.marker_slots += 1
        markable = (i for i in reversed(range(len(self.blocks))) if self.blocks[i].markable)
        target = next(markable, None)
        if target is None:
            return
        if not self.markers or self.markers[-1].block != target:
            self.markers.append(Marker(target, ttl_s, ("cache_control",)))
        elif self.markers[-1].ttl_s != ttl_s:
            self.faults.append(
                f"Top-level cache_control has ttl='{TTL_NAMES[ttl_s]}' but the target block "
                f"already has cache_control with ttl='{TTL_NAMES[self.markers[-1].ttl_s]}'. "
                "When both are specified on the same block, they must have matching TTLs."
            )

    def _lift_marker(
        self, parent: dict[str, Any], path: JsonPath, control: Json, kind: str
    ) -> Json:
        """Put a block's children in one spelling. A marker on the last child is the parent's."""
        children = list(_content(parent.get("content"), path))
        parent["content"] = [_canonical(child) for _, child in children]
        for position, (child_path, child) in enumerate(children, 1):
            self.has_image |= child.get("type") == "image"
            if child.get("cache_control") is None:
                continue
            if control is None and position == len(children):
                return child["cache_control"]
            self.faults.append(
                f"{dotted(child_path)}.cache_control: cache_control may not be specified within "
                f"`{kind}.content`. Instead, place it directly on `{kind}`"
            )
        return control

    def _mark(self, control: Json, block_path: JsonPath) -> None:
        if control is None:
            return
        path = (*block_path, "cache_control")
        if (ttl_s := self._ttl_s(control, path)) is not None:
            self.marker_slots += 1
            self.markers.append(Marker(len(self.blocks) - 1, ttl_s, path))

    def _ttl_s(self, control: Json, path: JsonPath) -> int | None:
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
        self.faults.append(dotted(path) + fault)
        return None


def _canonical(raw: dict[str, Any]) -> dict[str, Any]:
    """Sort a block's own keys only: the model reads the order inside schemas and tool inputs."""
    return {key: raw[key] for key in sorted(raw) if key != "cache_control" and raw[key] is not None}


def _holds_blocks(source: Json) -> bool:
    return isinstance(source, dict) and source.get("type") == "content"


def _objects(value: Json, path: JsonPath) -> list[dict[str, Any]]:
    if value is None:
        return []
    if not isinstance(value, list):
        raise PromptError(f"{dotted(path)}: Input should be a valid list")
    for index, item in enumerate(value):
        if not isinstance(item, dict):
            raise PromptError(f"{dotted(path)}.{index}: Input should be a valid dictionary")
    return value


def _content(value: Json, path: JsonPath) -> Iterator[tuple[JsonPath, dict[str, Any]]]:
    if isinstance(value, str):
        if value:
            yield path, {"type": "text", "text": value}
    else:
        for index, raw in enumerate(_objects(value, path)):
            yield (*path, index), raw


def _settings(body: Mapping[str, Any], has_image: bool) -> Iterator[Setting]:
    """The settings that differ from their defaults, since stating a default is no change."""
    if body.get("speed") not in (None, "standard"):
        yield Setting(Tier.SYSTEM, "speed", body["speed"])
    for name, default in (("tool_choice", "auto"), ("thinking", "disabled")):
        if isinstance(value := body.get(name), dict):
            stated = {key: item for key, item in _canonical(value).items() if item is not False}
            if stated != {"type": default}:
                yield Setting(Tier.MESSAGES, name, stated)
    if isinstance(config := body.get("output_config"), dict):
        for name, value in _canonical(config).items():
            if (name, value) != ("effort", "high"):
                yield Setting(Tier.MESSAGES, f"output_config.{name}", value)
    if has_image:
        yield Setting(Tier.MESSAGES, "images", True)
