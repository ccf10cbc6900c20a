"""Which earlier request one continues, told from content alone.

Most requests append a turn to an earlier one. The others are weighed against a few candidates:

- An *edit* differs from its parent somewhere, yet takes up its history again afterwards.
- A *fork* shares a history and then goes its own way. What follows the fork is new, and no miss.
- Anything else starts a conversation. It may still share its start with an unrelated request.
"""

from collections.abc import Iterable
from enum import IntEnum
from hashlib import sha256
from itertools import takewhile
from typing import NamedTuple

from warmfront.diagnosis.lineage.index import Thread
from warmfront.diagnosis.request import TrackedRequest, common_length, shared_blocks
from warmfront.diagnosis.texts import likeness, text_of
from warmfront.prompt.model import Block, Prompt, Tier

ALIKE = 0.8
"""From this likeness on, two texts count as versions of one."""
_DISTINCT_TOKENS = 16
"""Shorter texts, such as "yes" and "Understood.", turn up in unrelated conversations."""
_SUMMARY_TOKENS = 64
"""A note that turns were dropped is shorter."""
_CALL_IDS = ("tool_use_id", "toolUseId", "tool_call_id", "call_id")


class Kinship(IntEnum):
    FORK = 0
    EDIT = 1
    """A message changed."""
    SEQUEL = 2
    """All messages are there, though tools, system prompt, settings or model may have changed."""


class Parent(NamedTuple):
    thread: Thread
    request: TrackedRequest
    kinship: Kinship
    shared: int
    """Leading blocks with the same prefix keys."""
    common_messages: int
    """Leading message blocks with the same content."""

    @property
    def is_extended(self) -> bool:
        return self.shared == len(self.request.digests)


def appended_to(
    thread: Thread | None, request: TrackedRequest, shared: int | None = None
) -> Parent | None:
    """The parent, if the request adds at most one turn to the thread: no other can fit better."""
    if thread is None or (last := thread.last) is None:
        return None
    shared = shared_blocks(last, request) if shared is None else shared
    if shared < len(last.digests) or request.turns_after(shared - 1) > 1:
        return None
    if shared <= last.first_message < len(request.digests):
        # A request that only warms the head is the parent of no conversation.
        return None
    return Parent(thread, last, Kinship.SEQUEL, shared, shared - last.first_message)


def find_parent(request: TrackedRequest, candidates: Iterable[Thread]) -> Parent | None:
    """Of the candidates that it is related to, the one with which it shares most history."""
    blocks = request.prompt.blocks[request.first_message :]
    tokens = {block.digest: block.tokens for block in blocks}

    def fit(parent: Parent) -> tuple[int, bool, int, Kinship, float]:
        history = sum(map(tokens.__getitem__, tokens.keys() & parent.request.digests))
        return history, parent.is_extended, parent.shared, parent.kinship, parent.request.start_s

    parents = [parent for thread in candidates if (parent := _relate(thread, request))]
    return parents[0] if len(parents) == 1 else max(parents, key=fit, default=None)


def _relate(thread: Thread, after: TrackedRequest) -> Parent | None:
    before = thread.last
    if before is None:
        return None
    old, new = before.digests[before.first_message :], after.digests[after.first_message :]
    common, shared = common_length(old, new), shared_blocks(before, after)
    history = after.prompt.blocks[after.first_message : after.first_message + common]
    answered = any(block.role == "assistant" for block in history)
    ids = (before.given_conversation, after.given_conversation)
    if None not in ids and ids[0] != ids[1]:
        return None
    if old and common == len(old):
        if answered or shared == len(before.digests) or _takes_up(before, after, history):
            return Parent(thread, before, Kinship.SEQUEL, shared, common)
    elif common < min(len(old), len(new)) and _is_edit(before, after, common):
        return Parent(thread, before, Kinship.EDIT, shared, common)
    forks = answered or (shared < before.first_message + common and _twins(before, after, history))
    return Parent(thread, before, Kinship.FORK, shared, common) if forks else None


def _takes_up(before: TrackedRequest, after: TrackedRequest, opening: tuple[Block, ...]) -> bool:
    """Whether `after` goes on from an opening message that `before` has too."""
    if not after.turns_after(after.first_message + len(opening) - 1):
        return False
    # Any application's conversation may open with "Hello".
    return any(map(is_distinct, opening)) or _heads_overlap(before, after)


def _twins(before: TrackedRequest, after: TrackedRequest, opening: tuple[Block, ...]) -> bool:
    """Whether `after` is a second turn whose first was the same request as that of `before`.

    Equal requests share one thread, which the first of them to go on takes with it.
    """
    if not opening or after.turns_after(after.first_message) != 1:
        return False
    replies = [each.prompt.blocks[each.first_message + len(opening) :] for each in (before, after)]
    answered = all(rest and rest[0].role == "assistant" for rest in replies)
    return answered and _takes_up(before, after, opening)


def _heads_overlap(before: TrackedRequest, after: TrackedRequest) -> bool:
    """Whether two requests share a tool, or most of a system prompt."""
    if not set(before.digests[: before.first_message]).isdisjoint(after.digests):
        return True
    old, new = (
        "".join(map(text_of, each.prompt.blocks[each.tier_start(Tier.SYSTEM) : each.first_message]))
        for each in (before, after)
    )
    return likeness(old, new) >= ALIKE


def _is_edit(before: TrackedRequest, after: TrackedRequest, common: int) -> bool:
    """Whether `after` goes on from the end of `before`, though they part after `common` blocks."""
    old = before.prompt.blocks[before.first_message + common :]
    new = after.prompt.blocks[after.first_message + common :]
    replies = [at for at, block in enumerate(old) if block.role == "assistant"]
    start = after.first_message + common
    if not replies:
        return _last_turn_was_edited(old, new, common, after.turns_after(start - 1))
    places = {block.digest: at for at, block in enumerate(new)}
    kept = [at for at, block in enumerate(old) if block.digest in places]
    if not kept or _was_compacted(old, new, kept[0], places[old[kept[0]].digest]):
        return False
    # Something of the parent's last exchange must be there: a reply, or what was said after it.
    last_turn = replies[-1]
    while last_turn and old[last_turn - 1].role == "assistant":
        last_turn -= 1
    if kept[-1] < last_turn:
        return False
    kept_replies = [old[at] for at in kept if old[at].role == "assistant"]
    if any(block.kind != "text" for block in kept_replies) or _call_id(old[kept[-1]]):
        return True
    resumes = places[old[kept[-1]].digest]
    if kept[-1] == replies[-1] < len(old) - 1 and _asks_anew(old, new, kept[-1], resumes):
        return False
    moved_on = after.turns_after(start + resumes) > 0
    if not moved_on:
        return kept[-1] == len(old) - 1 and any(map(is_distinct, kept_replies))
    slid = new[0].digest == old[kept[0]].digest
    # The last reply came back altered, and what was said after it did not.
    reworded = common > 0 and kept[-1] == len(old) - 1 and is_distinct(old[-1])
    return slid or reworded or 2 * len(kept) >= len(old) > 2 or any(map(is_distinct, kept_replies))


def _was_compacted(old: tuple[Block, ...], new: tuple[Block, ...], left: int, came: int) -> bool:
    """Whether a summary took the place of most of the history, ahead of the turns that were kept.

    `left` blocks went and `came` blocks stand there now. A window that slides, or a summary that
    is rewritten with each turn, leaves the length much as it was.
    """
    replies = [sum(b.role == "assistant" for b in each) for each in (old[:left], new[:came])]
    summary = any(b.kind == "text" and b.tokens >= _SUMMARY_TOKENS for b in new[:came])
    gone = sum(b.tokens for b in old[:left]) - sum(b.tokens for b in new[:came])
    return replies[0] > replies[1] + 1 and summary and 2 * gone >= sum(b.tokens for b in old)


def _last_turn_was_edited(
    old: tuple[Block, ...], new: tuple[Block, ...], common: int, turns: int
) -> bool:
    """The two part within the parent's last message. With no reply to it, that is a new try."""
    if turns == 0:
        return False
    same_call = (call_id := _call_id(old[0])) is not None and call_id == _call_id(new[0])
    if same_call or likeness(text_of(new[0]), text_of(old[0])) >= ALIKE:
        return True
    if turns > 1:
        return False
    # The parent ended in something that is sent once and not kept, or the turn was put together
    # anew from the same blocks.
    kept = {block.digest for block in new}
    rebuilt = old[-1].digest in kept and any(is_distinct(b) for b in old if b.digest in kept)
    return rebuilt or (common > 0 and new[0].role == "assistant")


def _asks_anew(old: tuple[Block, ...], new: tuple[Block, ...], reply: int, resumes: int) -> bool:
    """Whether the two only share examples, as when these are picked for each question.

    The parent's last `reply` stands at `resumes`. An edit would have the same replies in their
    order, or something like the parent's question after it.
    """
    replies, resent = ([b.digest for b in each if b.role == "assistant"] for each in (old, new))
    if replies == resent[: len(replies)]:
        return False
    asked = "".join(map(text_of, old[reply + 1 :]))
    follows = "".join(map(text_of, takewhile(lambda b: b.role != "assistant", new[resumes + 1 :])))
    return max(likeness(asked, follows), likeness(follows, asked)) < ALIKE / 2


def _call_id(block: Block) -> object:
    """The call that a tool's result answers. No other conversation has its id."""
    return next(filter(None, map(block.content.get, _CALL_IDS)), None)


def is_distinct(block: Block) -> bool:
    return block.tokens >= _DISTINCT_TOKENS


def opening_digest(prompt: Prompt, workspace: str) -> bytes | None:
    """A conversation is known by its messages up to the first reply, if it has had one.

    This is for a caller that may keep digests only, such as the gateway.
    """
    digest = sha256(workspace.encode(errors="replace"))
    for block in prompt.blocks:
        if block.tier == Tier.MESSAGES:
            digest.update(block.digest)
        if block.role == "assistant":
            return digest.digest()
    return None
