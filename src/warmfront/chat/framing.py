"""Learn from a chat template the framing that it writes between each two kinds of content.

A prompt is then put together from the framing, which depends on nothing but its two neighbours.
So a template that rewrites history, or moves the system text to the newest turn, cannot change
what is already written.
"""

import re
from dataclasses import dataclass
from itertools import pairwise, product, zip_longest
from typing import NamedTuple

from warmfront.chat import definitions
from warmfront.chat.call_probe import probe_calls, spelt
from warmfront.chat.definitions import Definitions
from warmfront.chat.syntax import (
    CALL_ID,
    INDEX,
    NAME,
    PLAIN_CALLS,
    THOUGHTS,
    CallSyntax,
    ThoughtSyntax,
    atoms,
    common_end,
    common_start,
)
from warmfront.chat.template import THOUGHT_MARK, Template, between, mark
from warmfront.chat.vocabulary import Vocabulary
from warmfront.errors import InputError

# Kinds of content, in the letters of a template's shapes.
START, TOOL, SYSTEM, USER, ASSISTANT, RESULT, MID_SYSTEM = "^", "T", "S", "U", "A", "R", "M"
# What else an assistant writes. A preface is the text before a call.
CALL, PREFACE, THOUGHT = "C", "P", "H"

Framing = dict[tuple[str, str], str]

_LEAD_IN = {USER: "U", ASSISTANT: "UA", RESULT: "UCR", MID_SYSTEM: "UM", PREFACE: "UP"}
_LEAD_OUT = {USER: "AU", ASSISTANT: "U", RESULT: "AU", MID_SYSTEM: "AU"}


class Trim(NamedTuple):
    """What a template strips from each end of a content, as arguments to `str.strip`."""

    left: str | None = ""
    right: str | None = ""


@dataclass(frozen=True)
class NativeTools:
    """How a template that supports tools writes definitions and results."""

    definitions: Definitions
    after_system: bool
    quotes_results: bool
    ascii_results: bool
    """Whether it also escapes all but ASCII in the results that it quotes."""
    short_ids: bool
    """Whether it insists on ids of nine characters, as Mistral's do."""
    heads: dict[bool, Framing]
    """The framing up to the first message, with and without system text."""


@dataclass(frozen=True)
class TemplateFraming:
    """What a template writes around content. Kinds that it cannot place are missing."""

    framing: Framing
    replies: dict[tuple[str, bool], str]
    """What starts the reply after each kind, with and without thinking."""
    trims: dict[str, Trim]
    tools: NativeTools | None
    calls: CallSyntax
    thought: ThoughtSyntax | None


def probe_template(template: Template, vocabulary: Vocabulary) -> TemplateFraming:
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
    calls = probe_calls(template, framing[USER, ASSISTANT], framing[ASSISTANT, USER])
    if calls and not vocabulary.stop_ids.isdisjoint(vocabulary.parse(calls.opener + calls.head)):
        calls = None  # The reply would end where a call begins.
    results = _results(template, calls) if calls and (START, SYSTEM) in framing else {}
    tools = _native_tools(template, vocabulary) if results else None
    calls = calls if calls and tools else PLAIN_CALLS
    if tools:
        kinds.append(RESULT)
    framing |= _turns(template, kinds) | (results if tools else {})
    replies = {}
    for kind, thinking in product(kinds, (False, True)):
        shape = _LEAD_IN[kind]
        text = template.write(shape, enable_thinking=thinking)
        if (reply := between(text, mark(len(shape) - 1), None)) is not None:
            replies[kind, thinking] = reply
    trims = {kind: _trim(template, kind) for kind in (SYSTEM, *kinds)}
    trims[PREFACE] = _trim(template, PREFACE) if tools else trims[ASSISTANT]
    others = [kind for kind in kinds if kind != ASSISTANT and (kind, ASSISTANT) in framing]
    if tools:
        framing |= _native_calls(template, calls, others)
    thought, thoughts = _thoughts(template, vocabulary, calls, others, framing, replies)
    framing = _completed(framing | thoughts, calls, kinds)
    return TemplateFraming(framing, replies, trims, tools, calls, thought)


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
    # Two results follow two calls, unless the template takes only one.
    lead_ins = ["UDR"] * (left == right == RESULT) + [_LEAD_IN[left]]
    for lead_in, lead_out in product(lead_ins, (_LEAD_OUT[right], "")):
        text = template.write(lead_in + right + lead_out)
        if (
            gap := between(text, mark(at - 1), mark(at), blanks=right == RESULT)
        ) is not None and NAME * 2 not in gap:
            return gap
    return None


def _trim(template: Template, kind: str) -> Trim:
    shape, at = ("SU", 0) if kind == SYSTEM else (_LEAD_IN[kind], len(_LEAD_IN[kind]) - 1)
    shape += {ASSISTANT: USER, PREFACE: RESULT}.get(kind, "")

    def strips(around: str) -> bool:
        text = template.write(shape, around=around, arguments={})
        return mark(at) in text and around.format(mark(at)) not in text.replace("\\n", "\n")

    left = None if strips("   {}") else "\n" if strips("\n" * 5 + "{}") else ""
    right = None if strips("{}   ") else "\n" if strips("{}" + "\n" * 5) else ""
    return Trim(left, right)


def _call(calls: CallSyntax, position: int, earlier_turns: int = 0) -> str:
    """A turn's first call, after so many turns of one call each."""
    return spelt(calls, {"value": mark(position)}, earlier_turns * calls.counts_across_turns)


def _results(template: Template, calls: CallSyntax) -> Framing:
    """The framing that leads to a result, or none unless results can be placed."""
    first = between(template.write("UCR"), _call(calls, 1), mark(2), blanks=True)
    further = _gap(template, RESULT, RESULT)
    if first is None or further is None or _gap(template, RESULT, ASSISTANT) is None:
        return {}
    # A result may quote a number, which is then all that a second round changes.
    later = between(template.write("UCRCR"), _call(calls, 3, 1), mark(4), blanks=True)
    if calls.counts_across_turns:
        later_further = between(template.write("UCRDRR"), mark(4), mark(5), blanks=True)
        first, further = _numbered(first, later), _numbered(further, later_further)
        if first is None or further is None:
            return {}
    elif calls.fields and INDEX in calls.after_name:
        # A result quotes its call's number in the same words.
        label = re.escape(calls.after_name.partition(INDEX)[0].split()[-1])
        first, further = (re.sub(rf"({label})\d+", rf"\g<1>{INDEX}", x) for x in (first, further))
    else:
        third = between(template.write("UDRRR"), mark(3), mark(4), blanks=True)
        if INDEX in f"{_numbered(first, later)}{_numbered(further, third)}":
            return {}  # Results are counted in a way that calls are not.
    after_text = first.removeprefix(calls.closer)
    return {(CALL, RESULT): first, (ASSISTANT, RESULT): after_text, (RESULT, RESULT): further}


def _numbered(gap: str, later: str | None) -> str | None:
    """The gap, with a blank for each number that is one more later. None if other parts differ."""
    pairs = list(zip_longest(atoms(gap), atoms(later or ""), fillvalue=""))
    if any(a != b and not (a.isdecimal() and b == str(int(a) + 1)) for a, b in pairs):
        return None
    return "".join(a if a == b else INDEX for a, b in pairs)


def _native_tools(template: Template, vocabulary: Vocabulary) -> NativeTools | None:
    alone, with_system = (definitions.write_probes(template, shape) for shape in ("U", "SU"))
    for candidate, after in product(definitions.candidates(template, vocabulary), (True, False)):
        tools, system = [(TOOL, text) for text in candidate.probes], [(SYSTEM, mark(0))]
        head = system + tools if after else tools + system
        heads = {
            False: _framing_of(alone, [*tools, (USER, mark(0))]),
            True: _framing_of(with_system, [*head, (USER, mark(1))]),
        }
        if all(heads.values()):
            quotes_results = f'\\"{mark(2)}' in template.write("UCR", around='"{}')
            ascii_results = f"\\u00e9{mark(2)}" in template.write("UCR", around="é{}")
            short_ids = not template.write("UCR", call_id=CALL_ID * 2)
            return NativeTools(candidate, after, quotes_results, ascii_results, short_ids, heads)
    return None


def _native_calls(template: Template, calls: CallSyntax, others: list[str]) -> Framing:
    """As the newest turn has it, since that is what the model wrote and what it will go on from."""
    prefaced = template.write("UPR", arguments={})
    gaps = {(PREFACE, CALL): between(prefaced, mark(1), spelt(calls, {}))}
    for left in others:
        at = len(lead_in := _LEAD_IN[left])
        call = _call(calls, at, lead_in.count(CALL))
        gaps[left, CALL] = between(template.write(lead_in + "CR"), mark(at - 1), call)
        prefaced = template.write(lead_in + "PR", arguments={})
        gaps[left, PREFACE] = between(prefaced, mark(at - 1), mark(at))
    if template.write("UDR").count(mark(1)) < 2 and calls.head and not calls.tail:
        # Each call is a message, which only the framing ends.
        gaps[CALL, CALL] = between(template.write("UCCR"), _call(calls, 1), _call(calls, 2, 1))
    return {pair: gap for pair, gap in gaps.items() if gap is not None}


def _thoughts(
    template: Template,
    vocabulary: Vocabulary,
    calls: CallSyntax,
    others: list[str],
    framing: Framing,
    replies: dict[tuple[str, bool], str],
) -> tuple[ThoughtSyntax | None, Framing]:
    """The syntax of a thought, and the framing around one, if the model thinks."""
    known = [*THOUGHTS]
    found: Framing = {}
    if own := _own_thought(template, framing[USER, ASSISTANT]):
        known.append(own)
    for block, left, (letters, right) in product(
        (False, True), others, (("cR", CALL), ("a", ASSISTANT))
    ):
        at = len(_LEAD_IN[left])
        text = template.write(_LEAD_IN[left] + letters, thought_block=block, enable_thinking=True)
        before = between(text, mark(at - 1), THOUGHT_MARK)
        call = _call(calls, at, _LEAD_IN[left].count(CALL))
        after = between(text, THOUGHT_MARK, call if right == CALL else mark(at))
        if before is not None and any(before.rstrip().endswith(x.opener) for x in known):
            found.setdefault((left, THOUGHT), before)
            if after is not None:
                found.setdefault((THOUGHT, right), after)
    shown = "".join([*found.values(), *replies.values()])
    tokens = {x.closer for x in THOUGHTS if x.closer in template.source} & {*vocabulary.control_ids}
    fitting = [x for x in known if x.opener in shown] + [x for x in THOUGHTS if x.closer in tokens]
    fitting += [x for x in THOUGHTS if x.header_end and x.opener in template.source]
    if (syntax := next(iter(fitting), None)) is None:
        return None, {}
    # A template may show no thought, or only some, though its model writes them.
    for left in others:
        start = replies.get((left, True), framing[left, ASSISTANT])
        start += "" if start.rstrip().endswith(syntax.opener) else f"{syntax.opener}\n"
        found.setdefault((left, THOUGHT), start)
    end = found.get((THOUGHT, CALL), f"\n{syntax.closer}\n\n").removesuffix(calls.opener)
    found.setdefault((THOUGHT, ASSISTANT), end)
    again = syntax.closer if syntax.header_end else "\n"
    start = syntax.opener + found[USER, THOUGHT].rpartition(syntax.opener)[2]
    found[ASSISTANT, THOUGHT] = again + start
    # Where the prompt does not open the assistant's message, the model does, before its thought.
    ahead = found[USER, THOUGHT].rpartition(syntax.opener)[0]
    prompted = replies.get((USER, True), ahead)
    lead = ahead.removeprefix(prompted).lstrip() if ahead.startswith(prompted) else ""
    if lead and not syntax.header_end:
        syntax = ThoughtSyntax(lead + syntax.opener, syntax.closer.removesuffix(lead))
    return syntax, found


def _own_thought(template: Template, to_answer: str) -> ThoughtSyntax | None:
    """The tags that a template puts around a thought, if they are none of the known ones."""
    text = template.write("Ua", enable_thinking=True)
    before, after = between(text, mark(0), THOUGHT_MARK), between(text, THOUGHT_MARK, mark(1))
    if before is None or after is None:
        return None
    if any(x.opener in before or x.closer in after for x in THOUGHTS):
        return None
    shared = common_start(before, to_answer)
    opener = before.removeprefix(shared).strip()
    closer = after.removesuffix(common_end(after, to_answer.removeprefix(shared))).strip()
    if bool(opener) != bool(closer):
        raise InputError(
            f"The model's chat template marks no {'end' if opener else 'start'} of a thought, "
            "so its thoughts cannot be told from its answers."
        )
    return ThoughtSyntax(opener, closer) if opener else None


def _completed(known: Framing, calls: CallSyntax, kinds: list[str]) -> Framing:
    """Where the template does not say, what else an assistant writes is framed like its answer."""
    framing = dict(known)
    space = calls.separator if calls.separator.isspace() else ""
    framing.setdefault((PREFACE, CALL), space + calls.opener)
    framing.setdefault((CALL, CALL), calls.separator)
    framing[ASSISTANT, CALL], framing[CALL, ASSISTANT] = framing[PREFACE, CALL], calls.closer + "\n"
    for (left, right), gap in list(framing.items()):
        if right == ASSISTANT:
            framing.setdefault((left, CALL), gap + calls.opener)
            framing.setdefault((left, PREFACE), gap)
        elif left == ASSISTANT and right in (*kinds, THOUGHT):
            framing.setdefault((CALL, right), calls.closer + gap)
            if (THOUGHT, ASSISTANT) in framing and right != THOUGHT:
                framing[THOUGHT, right] = framing[THOUGHT, ASSISTANT] + gap
    return framing
