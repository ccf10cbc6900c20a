"""What to do about a miss, in a sentence or two that quote nothing from the request."""

from warmfront.apis.api import Dialect
from warmfront.cache.rules import Rules
from warmfront.cache.servers import SERVERS
from warmfront.diagnosis.change import Change
from warmfront.diagnosis.results import Cause, Pattern
from warmfront.prompt.model import Prompt

BY_PATTERN = {
    Pattern.TIMESTAMP: "Move the date or time out of the cached prefix, into the newest message.",
    Pattern.ID: "Move the per-request id out of the cached prefix, into the newest message.",
    Pattern.REORDERED_TOOLS: "Send the tools in one fixed order, such as sorted by name.",
    Pattern.KEY_ORDER: "Serialise JSON with its keys in the same order every time.",
    Pattern.WHITESPACE: "Resend the text byte for byte, since even whitespace changes the prefix.",
    Pattern.TRIMMED_HISTORY: "Leave earlier turns as they were, or trim rarely and in large steps.",
    Pattern.MOVED_SYSTEM_MESSAGE: (
        "Append new instructions at the end of the conversation, and leave them where they are."
    ),
}
BY_CAUSE = {
    Cause.MODEL_CHANGED: "Keep a conversation on one model, since each has a cache of its own.",
    Cause.TOOLS_CHANGED: "Send the same tools with every request, and defer those rarely needed.",
    Cause.SYSTEM_CHANGED: "Keep the system prompt fixed, and put what varies after its marker.",
    Cause.MESSAGES_CHANGED: "Resend earlier messages unchanged, and put what varies after them.",
    Cause.SETTINGS_CHANGED: "Keep this setting the same in all requests that share a prefix.",
}

EXPLICIT_MODE = 'Set prompt_cache_options.mode to "explicit", so that what changes is not written.'
UNREAD_WRITES = "Put the last marker on the last block that repeats, or send none."
CONCURRENT = "Send one request first, and the rest once its response has begun."
EVICTED = "Give the server more room with --cache-memory or --cache-disk."
EVICTED_OR_ROUTED = (
    "The prefix was unchanged, so the server evicted it or the request went to another replica."
)
UNMARKED = "Put a marker on the last block that repeats, before anything that varies."
UNSPLIT = "Split the block where it starts to vary, and put a marker on the part that repeats."
RULES_SAY_HIT = "The rules say hit: look for a router that rewrites requests or switches accounts."
UNTIMED = "Log time and first_token_time, which would show an expiry or a parallel write."
BEST_EFFORT = "This provider's cache is best effort, so act only if such misses are frequent."
IGNORED_MARKERS = "The markers cached nothing: check the model's minimum, and that they arrive."
USAGE_ONLY = "Log the request bodies too, since usage alone cannot show what changed."
DROPPED_SYSTEM = (
    "the model never sees the system prompt: it shares a block with Claude Code's billing header, "
    "and the API drops that block whole. Keep the header in a block of its own, or set "
    "CLAUDE_CODE_ATTRIBUTION_HEADER=0."
)
OR_PINGS = "or keep the entry warm with pings."
FROZEN_READ = "The read stays put while the history is written again: look for an early edit."
_WITH_MARKERS = (UNMARKED, UNSPLIT, BY_CAUSE[Cause.SYSTEM_CHANGED])


def for_change(change: Change, rules: Rules) -> str:
    if change.dropped_thinking and rules.strips_thinking:
        return "This model drops earlier thinking at each user turn: use one that keeps it."
    if change.dropped_thinking:
        return "Send earlier thinking blocks back as they came."
    if change.cause is Cause.SETTINGS_CHANGED and change.path == "images":
        return "The first image loses all cached messages: send it early, and do not remove it."
    return BY_PATTERN[change.pattern] if change.pattern else BY_CAUSE[change.cause]


def for_order(
    fixed: str, tokens: int, changing: str, prompt: Prompt, rules: Rules, *, keeps_markers: bool
) -> str:
    """`fixed` and `changing` say where the two texts are."""
    what = f"the fixed text at {fixed} (about {tokens:,} tokens)"
    move = f"Move {what} ahead of the changing text at {changing}"
    if not rules.takes_markers:
        return f"{move}."
    holder, marker = "a block of its own", "cache_control"
    if prompt.dialect == Dialect.CONVERSE:
        marker = "a cachePoint"
    elif rules.automatic:
        holder, marker = "a text part of a developer message", "prompt_cache_breakpoint"
    fix = f"{move}. Send it as {holder}, and mark that with {marker}."
    if keeps_markers:
        return fix
    if rules.automatic:
        return f"{fix} {EXPLICIT_MODE}"
    return f"{fix} Put no marker on what changes." if prompt.markers else fix


def place_words(path: str, offset: int) -> str:
    return f"{path}, from character {offset:,}" if offset else path


def within_reach(fix: str, path: str, rules: Rules) -> str:
    """The fix, or another where the request has no place for the marker that it asks for."""
    if fix not in _WITH_MARKERS:
        return fix
    if not (rules.takes_markers or rules.automatic):
        return "This model takes no markers here, so use one that does."
    if not rules.takes_markers:
        return "Put what repeats first, and what varies after it."
    if path in ("instructions", "input"):
        return (
            f"A string in `{path}` takes no marker. Send what repeats as a text part of a "
            "developer message, and mark that with prompt_cache_breakpoint."
        )
    if rules.automatic and path.startswith("tools"):
        return (
            "Tools take no marker here. Follow them with a fixed developer message, and mark that."
        )
    return fix


def for_expiry(idle_s: float, ttl_s: int, rules: Rules) -> str:
    if rules.takes_long_ttl and ttl_s < rules.long_ttl_s and idle_s < rules.long_ttl_s:
        longer = lifetime_words(rules.long_ttl_s)
        return f"Use the {longer} lifetime, {OR_PINGS}"
    lifetime = lifetime_words(ttl_s)
    return f"The pause outlasted the {lifetime} lifetime: group such requests closer in time."


def for_eviction(server: str) -> str:
    room = SERVERS[server].room_advice
    return f"{EVICTED_OR_ROUTED} Route by prefix if you have several, or {room}."


def for_lookback(rules: Rules) -> str:
    return f"Keep a marker within {rules.lookback - 1} blocks of where the last request ended."


def for_minimum(rules: Rules) -> str:
    remedy = "mark a longer prefix" if rules.takes_markers else "make the fixed start longer"
    return f"This model caches nothing under {rules.min_tokens:,} tokens: {remedy}."


def lifetime_words(seconds: int) -> str:
    return f"{seconds // 3600}-hour" if seconds % 3600 == 0 else f"{seconds / 60:g}-minute"
