"""Requests that continue no conversation, yet start almost as an earlier one did.

One-shot calls under a system prompt with a date in it are the usual case. Two applications whose
prompts merely differ are not: nothing that one sends was meant to be read by the other.
"""

from collections.abc import Iterator

from warmfront.diagnosis.change import tool_name
from warmfront.diagnosis.lineage.content import ALIKE, is_distinct
from warmfront.diagnosis.request import TrackedRequest, changed_setting
from warmfront.diagnosis.texts import common_chars, likeness, text_of, text_pattern
from warmfront.prompt.model import Block, Tier

_SHORT_CHARS = 400
_MOST_COMPARED = 8
"""More differing blocks than this, and two prompts are not versions of one."""


def alike_prefixes(before: TrackedRequest, after: TrackedRequest, shared: int) -> list[int]:
    """Each block of `before` past the shared ones, whose prefix `after` nearly repeats."""
    if not _comparable(before, after):
        return []
    found: list[int] = []
    alike = total = 0.0
    for at, block, score in _scores(before, after, shared):
        if at == before.first_message and alike < ALIKE * total:
            break
        if block.role == "assistant" and score < 1:
            break
        alike += score * block.tokens
        total += block.tokens
        if alike >= ALIKE * total and (score >= ALIKE or block.tier is not Tier.MESSAGES):
            found.append(at)
    return found


def common_tokens(before: TrackedRequest, after: TrackedRequest, shared: int) -> int:
    """The tokens with which the first differing block starts in both."""
    if shared >= min(len(before.digests), len(after.digests)) or before.model != after.model:
        return 0
    old, new = before.prompt.blocks[shared], after.prompt.blocks[shared]
    setting = changed_setting(before.prompt, after.prompt)
    if (old.role, old.kind, new.kind) != (new.role, "text", "text"):
        return 0
    if setting is not None and setting.tier <= new.tier:
        return 0
    text = text_of(old)
    tokens = before.sizes.through(shared) - before.sizes.through(shared - 1)
    return tokens * common_chars(text, text_of(new)) // max(1, len(text))


def _comparable(before: TrackedRequest, after: TrackedRequest) -> bool:
    """Another model, tool set or cache key is another application, unless it asks the same."""
    asked = after.prompt.blocks[after.first_message :]
    same = before.digests[before.first_message :] == after.digests[after.first_message :]
    if same and any(map(is_distinct, asked)):
        return True
    setting = changed_setting(before.prompt, after.prompt)
    if before.model != after.model or (setting is not None and setting.tier is Tier.TOOLS):
        return False
    old, new = (each.prompt.blocks[: each.tier_start(Tier.SYSTEM)] for each in (before, after))
    return old == new or sorted(map(tool_name, old)) == sorted(map(tool_name, new))


def _scores(
    before: TrackedRequest, after: TrackedRequest, shared: int
) -> Iterator[tuple[int, Block, float]]:
    """How much of each block of `before` is in `after`."""
    digests, compared = set(after.digests), 0
    for at, block in enumerate(before.prompt.blocks[shared:], shared):
        if block.digest in digests:
            yield at, block, 1.0
            continue
        place = after.tier_start(block.tier) + at - before.tier_start(block.tier)
        other = after.prompt.blocks[place] if place < len(after.digests) else None
        if other is not None and other.content == block.content:
            yield at, block, 1.0
            continue
        compared += 1
        if compared > _MOST_COMPARED:
            return
        yield at, block, _score(block, other) if other and other.tier is block.tier else 0.0


def _score(old: Block, new: Block) -> float:
    before, after = text_of(old), text_of(new)
    if old.tier is not Tier.MESSAGES and len(before) < _SHORT_CHARS:
        offset = common_chars(before, after)
        if offset and text_pattern(before, after, offset) is not None:
            return 1.0
    return likeness(before, after)
