"""Fixes in the words of the program that made the log, whose prompts its user does not write."""

from warmfront.diagnosis import fixes
from warmfront.diagnosis.results import Cause

_AGENTS = ("claude-code", "codex", "gemini-cli", "opencode", "pi")
_USERS_OWN = (
    Cause.MODEL_CHANGED,
    Cause.TOOLS_CHANGED,
    Cause.SYSTEM_CHANGED,
    Cause.SETTINGS_CHANGED,
)
"""An agent's user picks models and tools, and adds instructions."""

LONGER_LIFETIME = {
    "claude-code": "Set ENABLE_PROMPT_CACHING_1H=1 for Claude Code.",
    "pi": "Set PI_CACHE_RETENTION=long for pi.",
    "litellm": "Add ttl: 1h to the markers, or to `control` in cache_control_injection_points.",
}
_PAUSE = "No setting outlasts such a pause. Compacting before a break makes the next write smaller."
_AGENTS_OWN = "The agent builds this prompt, and has no setting for it."
_UNSEEN = "The agent or its provider did this. Run it under `warmfront run` to see which."
ATTRIBUTION = "Set CLAUDE_CODE_ATTRIBUTION_HEADER=0: this maker reads the header as prompt text."
_SETTINGS = {
    "claude-code": {
        Cause.MODEL_CHANGED: "Pick /model when a session starts, or right after /clear.",
        Cause.TOOLS_CHANGED: "Set ENABLE_TOOL_SEARCH=true, and connect MCP servers at the start.",
        Cause.SETTINGS_CHANGED: "Pick effort, thinking and fast mode when a session starts.",
    },
    "codex": {
        Cause.MODEL_CHANGED: "Set `model` in config.toml, and use /model only in a new session.",
        Cause.SETTINGS_CHANGED: "Set `model_reasoning_effort` in config.toml, and keep to it.",
    },
    "litellm": {
        Cause.NO_MARKER: "Set cache_control_injection_points in the model's litellm_params.",
        Cause.MODEL_CHANGED: "Give each model_name one model, and check the router's fallbacks.",
    },
}
_LITELLM = {
    fixes.USAGE_ONLY: "Log LiteLLM's standard logging payload with its messages, to see why.",
    fixes.RULES_SAY_HIT: "If deployments differ, add prompt_caching to optional_pre_call_checks.",
}

BEYOND_CONTROL = frozenset({_PAUSE, _AGENTS_OWN, _UNSEEN, fixes.BEST_EFFORT})
"""The fixes of losses that the user cannot affect."""
TAILORED = BEYOND_CONTROL | {
    ATTRIBUTION,
    *LONGER_LIFETIME.values(),
    *_LITELLM.values(),
    *(fix for by_cause in _SETTINGS.values() for fix in by_cause.values()),
}


def tailored(client: str, cause: Cause, fix: str) -> str:
    if own := _SETTINGS.get(client, {}).get(cause):
        return own
    if fix.endswith(fixes.OR_PINGS) and client in LONGER_LIFETIME:
        return LONGER_LIFETIME[client]
    if client not in _AGENTS or cause is Cause.EVICTED:
        return _LITELLM.get(fix, fix) if client == "litellm" else fix
    if cause is Cause.EXPIRED:
        return _PAUSE
    if cause is Cause.UNEXPLAINED:
        return _UNSEEN
    return fix if cause in _USERS_OWN else _AGENTS_OWN
