"""The earliest difference between two prompts, down to the character."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from warmfront.diagnosis.request import changed_setting, common_length
from warmfront.diagnosis.results import Cause, Pattern
from warmfront.diagnosis.texts import (
    FORGOTTEN,
    common_chars,
    excerpt,
    is_dated_line,
    spot_in_blank,
    text_of,
    text_pattern,
)
from warmfront.prompt.jsontext import Json, encode
from warmfront.prompt.model import Block, JsonPath, Prompt, Tier, dotted

_CAUSES = {
    Tier.TOOLS: Cause.TOOLS_CHANGED,
    Tier.SYSTEM: Cause.SYSTEM_CHANGED,
    Tier.MESSAGES: Cause.MESSAGES_CHANGED,
}
_SHORTEST_NOTE_CHARS = 12


class Change(NamedTuple):
    cause: Cause
    block: int
    """The first block of the later prompt that can no longer be read."""
    path: str
    offset: int | None
    """In characters, within the string at `path`."""
    pattern: Pattern | None
    before: str
    after: str
    """Short excerpts."""
    dropped_thinking: bool = False


class _Spot(NamedTuple):
    """The innermost values that differ."""

    path: JsonPath
    before: Json
    after: Json


def content_change(
    before: Prompt, after: Prompt, body: Mapping[str, Any] | None = None
) -> Change | None:
    """The earliest difference in blocks or settings, or None if one prompt extends the other.

    `body`, the later request, sharpens the path.
    """
    at = common_length(*([block.digest for block in each.blocks] for each in (before, after)))
    parted = at < min(len(before.blocks), len(after.blocks))
    tier = min(before.blocks[at].tier, after.blocks[at].tier) if parted else Tier.MESSAGES
    setting = changed_setting(before, after)
    if setting is not None and setting.tier <= tier:
        old, new = ({s.name: s.value for s in each.settings} for each in (before, after))
        block = sum(each.tier < setting.tier for each in after.blocks)
        name = setting.name
        return value_change(Cause.SETTINGS_CHANGED, block, name, old.get(name), new.get(name))
    return _block_change(before, after, at, tier, body) if parted else None


def stamp_change(prompt: Prompt, block: int, offset: int, body: Mapping[str, Any] | None) -> Change:
    """The change that the next minute will bring to a block that holds the current time."""
    holder = prompt.blocks[block]
    is_text, shown = holder.kind == "text", excerpt(text_of(holder), offset)
    path = _in_body(holder.path, ("text",) * is_text, body)
    return Change(
        _CAUSES[holder.tier], block, path, offset if is_text else None, Pattern.TIMESTAMP, "", shown
    )


def value_change(cause: Cause, block: int, path: str, before: Json, after: Json) -> Change:
    return Change(cause, block, path, None, None, _shown(before), _shown(after))


def _block_change(
    before: Prompt, after: Prompt, at: int, tier: Tier, body: Mapping[str, Any] | None
) -> Change:
    old, new, cause = before.blocks[at], after.blocks[at], _CAUSES[tier]
    # Of a block from before a restart, only a text's content can be compared.
    blank = old.kind != "text" and old.content.get("text") == FORGOTTEN
    if old.tier != new.tier or old.kind != new.kind or blank:
        spot = _Spot((), *(text_of(b) if b.tier == tier else "" for b in (old, new)))
        path = dotted(new.path if new.tier == tier else old.path)
        change = Change(cause, at, path, None, None, _shown(spot.before), _shown(spot.after))
    elif old.kind == "text" and FORGOTTEN in text_of(old):
        spot = _Spot(("text",), text_of(old), text_of(new))
        change = _describe(cause, at, _in_body(new.path, spot.path, body), spot)
    else:
        spot = _descend(old.content, new.content) or _Spot((), old.role, new.role)
        change = _describe(cause, at, _in_body(new.path, spot.path, body), spot)
    pattern = _structural_pattern(before, after, at, tier) or change.pattern
    if pattern is None and tier is Tier.SYSTEM:
        pattern = _system_pattern(
            _added(spot.before, spot.after), _added(spot.after, spot.before), after
        )
    elif pattern is None and _is_cut(old, new, spot):
        pattern = Pattern.TRIMMED_HISTORY
    if pattern is Pattern.REORDERED_TOOLS:
        names = _shown(tool_name(old)), _shown(tool_name(new))
        return Change(cause, at, dotted(new.path), None, pattern, *names)
    dropped_thinking = old.kind.endswith("thinking") and not new.kind.endswith("thinking")
    return change._replace(pattern=pattern, dropped_thinking=dropped_thinking)


def _describe(cause: Cause, at: int, path: str, spot: _Spot) -> Change:
    before, after = spot.before, spot.after
    if isinstance(before, str) and isinstance(after, str):
        offset = common_chars(before, after)
        if before.startswith(FORGOTTEN, offset):
            pattern, start = spot_in_blank(before, after, offset) or (None, None)
            return Change(cause, at, path, start, pattern, "", excerpt(after, start or offset))
        pattern = text_pattern(before, after, offset)
        shown = excerpt(before, offset), excerpt(after, offset)
        return Change(cause, at, path, offset, pattern, *shown)
    if isinstance(before, dict) and isinstance(after, dict) and before.keys() == after.keys():
        shown = _shown(", ".join(before)), _shown(", ".join(after))
        return Change(cause, at, path, None, Pattern.KEY_ORDER, *shown)
    before, after = _shown(before), _shown(after)
    pattern = text_pattern(before, after, common_chars(before, after))
    return Change(cause, at, path, None, pattern, before, after)


def _descend(before: Json, after: Json) -> _Spot | None:
    # Equal values may still differ in key order, or as 1 does from 1.0.
    if before == after and encode(before) == encode(after):
        return None
    steps: list[Any] = []
    if isinstance(before, dict) and isinstance(after, dict):
        if before.keys() != after.keys() or list(before) == list(after):
            steps = list({**after, **before})
            before, after = ({key: each.get(key) for key in steps} for each in (before, after))
    elif isinstance(before, list) and isinstance(after, list):
        steps = list(range(min(len(before), len(after))))
    for step in steps:
        if spot := _descend(before[step], after[step]):
            return spot._replace(path=(step, *spot.path))
    return _Spot((), before, after)


def _in_body(block_path: JsonPath, inner: JsonPath, body: Mapping[str, Any] | None) -> str:
    """A path within a block's one spelling, as the request itself spells it."""
    if body is None:
        return dotted(block_path if isinstance(block_path[-1], str) else (*block_path, *inner))
    node: Json = body
    path: list[str | int] = []
    for step in (*block_path, *inner):
        if isinstance(node, dict) and step not in node and len(node) == 1:
            # Converse wraps a block in its kind. Gemini takes one item for a list of one.
            ((key, wrapped),) = node.items()
            if isinstance(wrapped, dict):
                path.append(key)
                node = wrapped
        if isinstance(node, dict) and isinstance(step, int):
            continue
        if isinstance(node, dict):
            node = node.get(step)
        elif isinstance(node, list) and isinstance(step, int) and step < len(node):
            node = node[step]
        else:
            break
        path.append(step)
    return dotted(tuple(path))


def _structural_pattern(before: Prompt, after: Prompt, at: int, tier: Tier) -> Pattern | None:
    """A pattern in which blocks moved, came or went."""
    old, new = ([b for b in each.blocks[at:] if b.tier == tier] for each in (before, after))
    if tier is Tier.TOOLS:
        names = [list(map(tool_name, tools)) for tools in (old, new)]
        reordered = names[0] != names[1] and sorted(names[0]) == sorted(names[1])
        return Pattern.REORDERED_TOOLS if reordered else None
    old_digests, new_digests = ({block.digest for block in each} for each in (old, new))
    if tier is Tier.SYSTEM:
        added = "".join(text_of(block) for block in new if block.digest not in old_digests)
        removed = "".join(text_of(block) for block in old if block.digest not in new_digests)
        return None if added and removed else _system_pattern(added, removed, after)
    if old[0].role == "system" and new[0].role != "system" and old[0].digest in new_digests:
        return Pattern.MOVED_SYSTEM_MESSAGE
    dropped = old[0].digest not in new_digests and new[0].digest in old_digests
    summarised = len(old_digests - new_digests) > 2 and len(new) < len(old)
    return (
        Pattern.TRIMMED_HISTORY if dropped or (summarised and old_digests & new_digests) else None
    )


def tool_name(tool: Block) -> str:
    function = tool.content.get("function")
    holder = function if isinstance(function, dict) else tool.content
    return str(holder.get("name") or holder.get("type") or next(iter(holder), ""))


def _is_cut(old: Block, new: Block, spot: _Spot) -> bool:
    """Whether an earlier message came back shorter: cut off, or a result cleared."""
    if old.tier is not Tier.MESSAGES or old.kind != new.kind or new.size_bytes >= old.size_bytes:
        return False
    if old.kind == "tool_result":
        return True
    texts = isinstance(spot.before, str) and isinstance(spot.after, str)
    return texts and 2 * common_chars(spot.before, spot.after) > len(spot.after)


def _added(before: Json, after: Json) -> str:
    """The text that was put at the start or the end of another, if that is all that happened."""
    if not (isinstance(before, str) and isinstance(after, str)) or len(after) <= len(before):
        return ""
    if after.startswith(before):
        return after[len(before) :]
    return after[: len(after) - len(before)] if after.endswith(before) else ""


def _system_pattern(added: str, removed: str, after: Prompt) -> Pattern | None:
    """The pattern of text that the system prompt gained or lost."""
    if is_dated_line(added) or is_dated_line(removed):
        return Pattern.TIMESTAMP
    noted = len(added) >= _SHORTEST_NOTE_CHARS and _has_reply(after)
    return Pattern.MOVED_SYSTEM_MESSAGE if noted else None


def _has_reply(prompt: Prompt) -> bool:
    return any(block.role == "assistant" for block in prompt.blocks)


def _shown(value: Json) -> str:
    if value is None:
        return ""
    return excerpt(value if isinstance(value, str) else encode(value).decode(), 0)
