"""Bedrock's Converse dialect, which Nova's InvokeModel bodies share."""

from collections.abc import Iterator, Mapping
from typing import Any

from warmfront.apis.anthropic.markers import TTLS_S, spelled
from warmfront.apis.anthropic.request import message_settings
from warmfront.apis.api import Dialect
from warmfront.apis.parts import (
    Memo,
    Part,
    as_object,
    canonical,
    edited,
    first_object,
    join,
    objects,
    read_parts,
    required_list,
)
from warmfront.prompt.jsontext import Fields, Json
from warmfront.prompt.model import (
    Block,
    Feature,
    JsonPath,
    Prompt,
    PromptError,
    Setting,
    Tier,
    dotted,
)

_KINDS = {
    "toolSpec": "tool",
    "systemTool": "tool",
    "toolUse": "tool_use",
    "toolResult": "tool_result",
    "reasoningContent": "thinking",
}
_FEATURE_OF_KIND = {"image": Feature.IMAGE, "thinking": Feature.THINKING}
_MARKABLE_KINDS = ("text", "image", "tool", "tool_use", "tool_result")
_MODEL_FIELDS = "additionalModelRequestFields"
_OWN_FIELDS = {"toolConfig", "inferenceConfig", "modelId", _MODEL_FIELDS}


def recognises(body: Mapping[str, Any]) -> bool:
    blocks = (first_object(body.get("messages")).get("content"), body.get("system"))
    untyped = any(block and "type" not in block for block in map(first_object, blocks))
    return "messages" in body and (untyped or not _OWN_FIELDS.isdisjoint(body))


def add_marker(body: Fields, block_path: JsonPath, ttl_s: int) -> Json:
    point, after = {"cachePoint": spelled("default", ttl_s)}, int(block_path[-1]) + 1
    return edited(body, block_path[:-1], lambda blocks: [*blocks[:after], point, *blocks[after:]])


def parse_converse(body: Mapping[str, Any], memo: Memo | None = None) -> Prompt:
    """A block's content is what stands under its one key, or `{"text": ...}` for text."""
    config = as_object(body.get("toolConfig") or {}, ("toolConfig",))
    parts = read_parts(memo, _read_tools, [config.get("tools")])
    parts += read_parts(memo, _read_system, [body.get("system")])
    parts += read_parts(memo, _read_message, required_list(body, "messages"))
    whole = join(parts)
    if body.get("promptVariables"):
        whole.note(Feature.HELD_HISTORY)
    settings = _settings(body, config, whole.features)
    return whole.prompt(Dialect.CONVERSE, body.get("modelId"), settings)


def _read_tools(value: Json, _: int) -> Part:
    return _read_blocks(value, ("toolConfig", "tools"), Tier.TOOLS, "tools")


def _read_system(value: Json, _: int) -> Part:
    return _read_blocks(value, ("system",), Tier.SYSTEM, "system")


def _read_message(message: Json, index: int) -> Part:
    role = as_object(message, ("messages", index)).get("role")
    if role not in ("user", "assistant", "system"):
        raise PromptError(f"messages.{index}.role: Input should be 'user' or 'assistant'")
    return _read_blocks(message.get("content"), ("messages", index, "content"), Tier.MESSAGES, role)


def _read_blocks(value: Json, list_path: JsonPath, tier: Tier, role: str) -> Part:
    part = Part()
    for path, raw in objects(value, list_path):
        # Nova's own format puts the point in the block that it ends.
        if fields := canonical(raw, "cachePoint"):
            _add_block(part, tier, role, fields, path)
        if raw.get("cachePoint") is not None:
            _add_point(part, raw["cachePoint"], (*path, "cachePoint"))
    return part


def _add_block(part: Part, tier: Tier, role: str, fields: dict[str, Any], path: JsonPath) -> None:
    name, value = next(iter(fields.items()))
    kind = _KINDS.get(name, name)
    content = canonical(value) if isinstance(value, dict) and len(fields) == 1 else fields
    if kind in _FEATURE_OF_KIND:
        part.note(_FEATURE_OF_KIND[kind])
    blank = isinstance(value, str) and not value.strip()
    part.add(tier, role, kind, path, content, markable=kind in _MARKABLE_KINDS and not blank)


def _add_point(part: Part, point: Json, path: JsonPath) -> None:
    if not isinstance(point, dict) or point.get("type") != "default":
        part.fault(f"{dotted(path)}.type: Input should be 'default'")
    elif (ttl := point.get("ttl") or "5m") not in tuple(TTLS_S):
        part.fault(f"{dotted(path)}.ttl: Input should be '5m' or '1h'")
    elif part.blocks and part.blocks[-1].kind == "thinking":
        part.fault(f"{dotted(path)}: a cache point cannot follow reasoning")
    elif part.blocks and _is_text_document(part.blocks[-1]):
        part.fault(f"{dotted(path)}: a cache point cannot follow a document that is no PDF")
    else:
        part.mark(TTLS_S[ttl], path)


def _is_text_document(block: Block) -> bool:
    return block.kind == "document" and block.content.get("format") != "pdf"


def _settings(
    body: Mapping[str, Any], config: Mapping[str, Any], features: frozenset[Feature]
) -> Iterator[Setting]:
    if config.get("toolChoice") not in (None, {"auto": {}}):
        yield Setting(Tier.MESSAGES, "toolConfig.toolChoice", config["toolChoice"])
    if isinstance(fields := body.get(_MODEL_FIELDS), dict):
        yield from message_settings(fields, f"{_MODEL_FIELDS}.")
    if body.get("outputConfig"):
        yield Setting(Tier.MESSAGES, "outputConfig", body["outputConfig"])
    if Feature.IMAGE in features:
        yield Setting(Tier.MESSAGES, "images", True)
