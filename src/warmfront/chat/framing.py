"""Learn from a chat template the framing that it writes between each two kinds of content.

The template runs only here, when the model is loaded. A prompt is then put together from the
framing, which depends on nothing but its two neighbours. So a template that rewrites history,
or moves the system text to the newest turn, cannot change what is already written.
"""

from dataclasses import dataclass
from itertools import pairwise, product
from typing import NamedTuple

from warmfront.chat.syntax import CallSyntax, ToolSyntax, as_function
from warmfront.chat.template import PROBE_TOOL, Template, between, mark
from warmfront.errors import InputError

# Kinds of content, in the letters of a template's shapes.
START, TOOL, SYSTEM, USER, ASSISTANT, RESULT, MID_SYSTEM = "^", "T", "S", "U", "A", "R", "M"

Framing = dict[tuple[str, str], str]

_LEAD_IN = {USER: "U", ASSISTANT: "UA", RESULT: "UCR", MID_SYSTEM: "UM"}
_LEAD_OUT = {USER: "AU", ASSISTANT: "U", RESULT: "AU", MID_SYSTEM: "AU"}
_PROBE_TOOLS = [
    {
        "name": name,
        "description": "Zq text",
        "input_schema": {
            "type": "object",
            "properties": {"value": {"type": "string", "description": "Zq value"}},
            "required": ["value"],
        },
    }
    for name in (PROBE_TOOL, f"{PROBE_TOOL}_2")
]


class Trim(NamedTuple):
    """What a template strips from each end of a content, as arguments to `str.strip`."""

    left: str | None = ""
    right: str | None = ""


@dataclass(frozen=True)
class NativeTools:
    """How a template that supports tools writes definitions, calls and results."""

    definitions: ToolSyntax
    calls: CallSyntax
    after_system: bool
    quotes_results: bool
    heads: dict[bool, Framing]
    """The framing up to the first message, with and without system text."""
    turns: Framing


@dataclass(frozen=True)
class TemplateFraming:
    """What a template writes around content. Kinds that it cannot place are missing."""

    framing: Framing
    replies: dict[tuple[str, bool], str]
    """What starts the reply after each kind, with and without thinking."""
    trims: dict[str, Trim]
    tools: NativeTools | None


def probe_template(template: Template) -> TemplateFraming:
    framing = _head(template, "") | _turns(template, [USER, ASSISTANT])
    if not {(START, USER), (USER, ASSISTANT), (ASSISTANT, USER)} <= framing.keys():
        reason = template.last_error or "it does not write each message once and in order"
        raise InputError(f"The model's chat template cannot hold a conversation: {reason}")
    if {(START, SYSTEM), (SYSTEM, USER)} <= (system := _head(template, SYSTEM)).keys():
        framing |= system
    kinds = [USER, ASSISTANT]
    to_system = _gap(template, USER, MID_SYSTEM)
    # Some templates take any role but the user's for the assistant's, or give it no framing.
    has_own_framing = to_system not in (None, "", framing[USER, ASSISTANT])
    if has_own_framing and _gap(template, MID_SYSTEM, ASSISTANT):
        kinds.append(MID_SYSTEM)
    tools = _native_tools(template, framing) if (START, SYSTEM) in framing else None
    if tools:
        kinds.append(RESULT)
    framing |= _turns(template, kinds) | (tools.turns if tools else {})
    replies = {}
    for kind, thinking in product(kinds, (False, True)):
        shape = _LEAD_IN[kind]
        text = template.write(shape, enable_thinking=thinking)
        if (reply := between(text, mark(len(shape) - 1), None)) is not None:
            replies[kind, thinking] = reply
    trims = {kind: _trim(template, kind) for kind in (SYSTEM, *kinds)}
    return TemplateFraming(framing, replies, trims, tools)


def _head(template: Template, system: str) -> Framing:
    """Taken from a first request, where no template has moved the system text yet."""
    found: Framing = {}
    for first, rest in ((ASSISTANT, USER), (USER, "")):
        kinds = system + first
        contents = [(kind, mark(at)) for at, kind in enumerate(kinds)]
        found |= _framing_of(template.write(kinds + rest), contents)
    return found


def _framing_of(text: str, contents: list[tuple[str, str]]) -> Framing:
    """The framing before each of the first contents in a text, if all stand in the order given."""
    found = {}
    for (left_kind, left), (right_kind, right) in pairwise([(START, None), *contents]):
        if (gap := between(text, left, right)) is None:
            return {}
        found[left_kind, right_kind] = gap
    return found


def _turns(template: Template, kinds: list[str]) -> Framing:
    pairs = [(left, right) for left, right in product(kinds, kinds) if left != right]
    return {pair: gap for pair in pairs if (gap := _gap(template, *pair)) is not None}


def _gap(template: Template, left: str, right: str) -> str | None:
    """As history has it, or else as the newest turn does, for templates that drop old content."""
    at = len(_LEAD_IN[left])
    for lead_out in (_LEAD_OUT[right], ""):
        text = template.write(_LEAD_IN[left] + right + lead_out)
        if (gap := between(text, mark(at - 1), mark(at))) is not None:
            return gap
    return None


def _trim(template: Template, kind: str) -> Trim:
    shape, at = ("SU", 0) if kind == SYSTEM else (_LEAD_IN[kind], len(_LEAD_IN[kind]) - 1)
    shape += USER if kind == ASSISTANT else ""

    def strips(around: str) -> bool:
        text = template.write(shape, around=around)
        return mark(at) in text and around.format(mark(at)) not in text.replace("\\n", "\n")

    left = None if strips("   {}") else "\n" if strips("\n" * 5 + "{}") else ""
    right = None if strips("{}   ") else "\n" if strips("{}" + "\n" * 5) else ""
    return Trim(left, right)


def _native_tools(template: Template, framing: Framing) -> NativeTools | None:
    """None unless definitions and calls are JSON that replies can be parsed and forced in."""
    calls, to_result = _calls(template, framing) or (None, "")
    between_results = _gap(template, RESULT, RESULT)
    if calls is None or between_results is None or _gap(template, RESULT, ASSISTANT) is None:
        return None
    turns = {(ASSISTANT, RESULT): to_result, (RESULT, RESULT): between_results}
    quotes_results = f'\\"{mark(2)}' in template.write("UCR", around='"{}')
    for wrapped, indent, after_system in product((True, False), (None, 2, 4), (True, False)):
        syntax = ToolSyntax(wrapped, indent)
        heads = {each: _tool_head(template, syntax, each, after_system) for each in (False, True)}
        if all(heads.values()):
            return NativeTools(syntax, calls, after_system, quotes_results, heads, turns)
    return None


def _calls(template: Template, framing: Framing) -> tuple[CallSyntax, str] | None:
    """The syntax of a call, and the framing between its closer and its result."""
    for key, shape in product(("arguments", "parameters"), ("UCRAU", "UCR")):
        call = CallSyntax("", "", key).spell(PROBE_TOOL, {"value": mark(1)})
        text = template.write(shape)
        before, after = between(text, mark(0), call), between(text, call, mark(2))
        if before is None or after is None or not before.startswith(framing[USER, ASSISTANT]):
            continue
        to_user = between(template.write("UCU"), call, mark(2)) or ""
        closer = to_user.removesuffix(framing[ASSISTANT, USER])
        opener = before.removeprefix(framing[USER, ASSISTANT])
        if closer != to_user and after.startswith(closer) and _can_repeat(opener, closer):
            return CallSyntax(opener, closer, key), after.removeprefix(closer)
    return None


def _can_repeat(opener: str, closer: str) -> bool:
    """Whether each call has its own pair of tags or none, unlike calls that share a list."""
    return bool(opener.strip()) == bool(closer.strip()) and not opener.rstrip().endswith("[")


def _tool_head(template: Template, syntax: ToolSyntax, system: bool, after_system: bool) -> Framing:
    tools = [{"type": "function", "function": as_function(tool)} for tool in _PROBE_TOOLS]
    definitions = [(TOOL, syntax.spell(tool)) for tool in _PROBE_TOOLS]
    if not system:
        return _framing_of(template.write("U", tools=tools), [*definitions, (USER, mark(0))])
    text = [(SYSTEM, mark(0))]
    head = text + definitions if after_system else definitions + text
    return _framing_of(template.write("SU", tools=tools), [*head, (USER, mark(1))])
