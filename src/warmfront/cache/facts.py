"""How each provider and model departs from the defaults of `Rules`, and who says so.

Facts apply in order, so a later one refines an earlier one. A model keeps its maker's rules behind
another provider's wire format. All were last checked on 2026-12-31.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from warmfront.cache.servers import SELF_HOSTED, VLLM
from warmfront.prompt.model import THIRTY_MINUTES_S, TWELVE_HOURS_S


class Fact(NamedTuple):
    provider: str
    """`*` for all."""
    models: str
    """A regular expression for the whole of a name as `names.family_name` spells it."""
    values: Mapping[str, Any]
    source: str


_CLAUDE_DOCS = "Claude platform docs, 2026-08-22"
_CLAUDE_GUIDE = "Anthropic's prompt caching guide in anthropics/skills"
_QUOTED = "the provider's docs as third parties quote them; unconfirmed"
_AWS = "Bedrock user guide, 2026-06-23"
_OPENAI_GUIDE = "OpenAI prompt caching guide"
_GOOGLE = "Google's caching pages"
_RECORDED = "public recordings"

_UNNAMED = r"(?!claude|nova|gemini|gpt-).*"
_NO_LIMIT = 1_000_000
_OPENAI = {
    "automatic": True,
    "lookback": _NO_LIMIT,
    "short_ttl_s": THIRTY_MINUTES_S,
    "long_ttl_s": TWELVE_HOURS_S,
}
# The unread tail is what public recordings show.
_ANY_PREFIX = {
    "takes_markers": False,
    "takes_long_ttl": False,
    "step_tokens": 128,
    "unread_tail_tokens": 32,
}
_GEMINI = {
    **_ANY_PREFIX,
    "automatic": True,
    "lookback": _NO_LIMIT,
    "step_tokens": 1,
    "ttl_known": False,
}
_NO_LIFETIME_S = 10 * 365 * 86_400
# Each computes at least a prompt's last token, for its logits.
_SERVER = {
    **_ANY_PREFIX,
    "automatic": True,
    "evicts": True,
    "lookback": _NO_LIMIT,
    "min_tokens": 1,
    "step_tokens": 1,
    "unread_tail_tokens": 1,
    "short_ttl_s": _NO_LIFETIME_S,
    "long_ttl_s": _NO_LIFETIME_S,
}
_OLDER_CLAUDE = r"claude-(3-.*|haiku-4-5|sonnet-4(-[05])?|opus-4(-[01])?)"
_NEWER_CLAUDE = r"claude-([a-z]+-(5-([6-9]|\d\d)|[6-9](-\d\d?)?)|(fable|mythos)-5-[3-5])"

FACTS = (
    Fact("*", r"claude-(fable|mythos|opus)-5", {"min_tokens": 512}, _CLAUDE_DOCS),
    Fact("*", r"claude-(fable|mythos)-5-1", {"min_tokens": 512}, _CLAUDE_GUIDE),
    Fact("*", r"claude-(fable|mythos)-5-2", {"min_tokens": 512}, _QUOTED),
    Fact("*", r"claude-(opus|sonnet|haiku)-5-5", {"min_tokens": 512}, _QUOTED),
    Fact("*", _NEWER_CLAUDE, {"min_tokens": 512}, "assumed to be as its predecessor"),
    Fact("*", r"claude-(opus-4-7|3-5-haiku|haiku-3-5)", {"min_tokens": 2048}, _CLAUDE_DOCS),
    Fact("*", r"claude-(opus-4-[56]|haiku-4-5)", {"min_tokens": 4096}, _CLAUDE_DOCS),
    Fact("*", _OLDER_CLAUDE, {"strips_thinking": True}, _CLAUDE_DOCS),
    Fact("bedrock", r".*", {"collapses_tool_runs": False}, f"{_CLAUDE_GUIDE}: Claude API only"),
    Fact("bedrock", r"(?!claude|nova).*", {"takes_markers": False}, _AWS),
    Fact("bedrock", r"(?!claude).*", {"takes_long_ttl": False}, _AWS),
    Fact("bedrock", r"claude-(3-.*|\w+-4(-[01])?)", {"takes_long_ttl": False}, _AWS),
    Fact("bedrock", r"claude-3-(haiku|opus|sonnet|5-sonnet)", {"takes_markers": False}, _AWS),
    Fact("bedrock", r"claude-opus-4-7", {"min_tokens": 4096}, f"{_AWS}; not tried"),
    Fact("bedrock", r"nova.*", {"settings_lose_all": True}, _RECORDED),
    Fact("bedrock", r"nova.*", {"marks_text_only": True}, _AWS),
    Fact("openai", _UNNAMED, {**_OPENAI, **_ANY_PREFIX}, _OPENAI_GUIDE),
    Fact("*", r"gpt-.*", {**_OPENAI, **_ANY_PREFIX}, _OPENAI_GUIDE),
    Fact(
        "*",
        r"gpt-(5-([6-9]|\d\d)|[6-9]|[12]\d)(-.*)?",
        {"takes_markers": True, "takes_long_ttl": True, "step_tokens": 0, "unread_tail_tokens": 0},
        "openai 3.77.0",
    ),
    Fact("bedrock", r"gpt-.*", {"takes_long_ttl": False}, f"{_AWS}; not tried"),
    Fact("gemini", _UNNAMED, {**_GEMINI, "min_tokens": 4096}, _GOOGLE),
    Fact("*", r"gemini.*", _GEMINI, _GOOGLE),
    Fact("*", r"gemini.*", {"min_tokens": 4096}, _QUOTED),
    Fact("*", r"gemini-2-5.*", {"min_tokens": 2048}, _QUOTED),
    Fact("*", r"gemini-4-argon.*", {"min_tokens": 6144}, f"{_GOOGLE}, for Vertex; not tried"),
    Fact(SELF_HOSTED, r".*", _SERVER, "llama-server b9222, run; the source of vLLM and SGLang"),
    Fact(VLLM, r".*", {"step_tokens": 16}, "vLLM's default --block-size"),
)
