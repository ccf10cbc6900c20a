"""Learn the syntax of a model's calls, by comparing what its template writes for several."""

import re
from itertools import product
from types import NoneType
from typing import Any

from warmfront.chat.syntax import (
    CALL_ID,
    CDATA,
    INDEX,
    NAME,
    THOUGHTS,
    CallSyntax,
    FieldSyntax,
    atoms,
    common_end,
    common_start,
    spaced_json,
)
from warmfront.chat.template import Template, mark

_NUMBERS = {"zqa": 7771, "zqb": 7772}
_STRINGS = {"zqa": "7771", "zqb": "7772"}
_QUOTED = {"zqa": 'say "so"'}
_OF_EACH_TYPE = {"zqc": True, "zqb": None, "zqa": {"b": [1, "x"], "a": False}, "zqd": ["x", True]}
_FIELDS = re.compile(f"{NAME}(.*?)zqa(.*?)7771(.*?)zqb.*?7772", re.DOTALL)
_PYTHON_TYPES: tuple[tuple[type, ...], ...] = (
    (),
    (NoneType,),
    (bool,),
    (bool, NoneType),
    (bool, NoneType, list),
    (object,),
)


def probe_calls(template: Template, to_assistant: str, to_user: str) -> CallSyntax | None:
    """None unless calls can be read back. The gaps are those around an answer."""
    if (body := _body(template)) is None:
        return None
    syntax, pattern = body
    one, two = (_around(pattern, _written(template, letter, _NUMBERS)) for letter in "CD")
    if len(two) == 3 and (numbered := _numbered_heads(one[0], two[1])):
        first_index, one[0], two[1] = numbered
        syntax = syntax._replace(first_index=first_index)
    before, after = one[0].removeprefix(common_start(one[0], to_assistant)), one[-1]
    for thought in THOUGHTS:
        before = before.rpartition(thought.closer)[2]
    before = before.lstrip()
    turn_end = _turn_end(to_user)
    ends_turn = turn_end is not None and turn_end in after
    after = after.partition(turn_end)[0] if turn_end else after
    if len(two) == 3:
        tail = common_start(after, two[1])
        head = common_end(before, two[1].removeprefix(tail))
        closer = after.removeprefix(tail)
        if not ends_turn:
            # The result follows within the turn, so only a tag that opened the calls needs closing.
            closer = "".join(closer.partition(">")[:2]) if before != head else ""
        syntax = syntax._replace(
            opener=before.removesuffix(head),
            head=head,
            tail=tail,
            separator=two[1].removeprefix(tail).removesuffix(head),
            closer=closer,
        )
    else:
        syntax = syntax._replace(head=before, tail=after if ends_turn else "")
    if not (before or syntax.arguments_key):
        return None  # Nothing would tell a call from text.
    ascii_only = "\\u00e9" in _written(template, "C", {"zqa": ["é"]})
    syntax = syntax._replace(ascii_only=ascii_only)
    if syntax.fields:
        syntax = _with_values(template, syntax, syntax.fields._replace(ascii_only=ascii_only))
    if INDEX in syntax.frame[0]:
        second_round = template.write("UCRCR", arguments=_NUMBERS).partition(mark(2))[2]
        syntax = syntax._replace(counts_across_turns=spelt(syntax, _NUMBERS, 1) in second_round)
    return syntax if all(_agrees(template, syntax, each) for each in (_STRINGS, _QUOTED)) else None


def spelt(syntax: CallSyntax, arguments: dict[str, Any], earlier_calls: int = 0) -> str:
    """A made-up call, numbered as if so many were counted before it."""
    blanks = {NAME: NAME, CALL_ID: CALL_ID, INDEX: str(syntax.first_index + earlier_calls)}
    return "".join(map(str, syntax.spell(arguments, blanks, lambda text: [text])))


def _numbered_heads(first: str, second: str) -> tuple[int, str, str] | None:
    """Where a number stands before each of two calls: the first, and both texts with a blank."""
    shared = common_end(first, second)
    (*start, number), (*middle, following) = (
        atoms(each.removesuffix(shared)) or [""] for each in (first, second)
    )
    if (number, following) not in (("0", "1"), ("1", "2")):
        return None
    return int(number), "".join([*start, INDEX, shared]), "".join([*middle, INDEX, shared])


def _turn_end(to_user: str) -> str | None:
    """The tag that ends a turn. One that closes several things, as in Kimi K3, would not tell."""
    parts = atoms(to_user.strip())
    if parts and len(parts[0]) > 1 and parts.count(parts[0]) > 1:
        return next((x for x in parts if x[0] == "<" and parts.count(x) == 1), parts[0])
    return next(iter(parts), None)


def _written(template: Template, letter: str, arguments: dict[str, Any]) -> str:
    """All between a question and the result of the call that follows it."""
    text = template.write(f"U{letter}R", arguments=arguments)
    return text.partition(mark(0))[2].partition(mark(2))[0]


def _agrees(template: Template, syntax: CallSyntax, arguments: dict[str, Any]) -> bool:
    return spelt(syntax, arguments) in _written(template, "C", arguments)


def _around(pattern: re.Pattern[str], text: str) -> list[str]:
    return pattern.split(text)[:: pattern.groups + 1]


def _body(template: Template) -> tuple[CallSyntax, re.Pattern[str]] | None:
    """A syntax with nothing around its body yet, and a pattern for the body of a made-up call."""
    text = _written(template, "C", _NUMBERS)
    for key in ("arguments", "parameters"):
        syntax = CallSyntax("", "", key)
        if (body := spelt(syntax, _NUMBERS)) in text:
            return syntax, re.compile(re.escape(body))
    pattern = re.compile(f"{NAME}(.*?){re.escape(spaced_json(_NUMBERS))}", re.DOTALL)
    if found := pattern.search(text):
        counts = len(set(pattern.findall(_written(template, "D", _NUMBERS)))) > 1
        after_name = re.sub(r"\b0\b", INDEX, found[1]) if counts else found[1]
        return CallSyntax("", "", after_name=after_name), pattern
    found, strings = _FIELDS.search(text), _FIELDS.search(_written(template, "C", _STRINGS))
    if not found or not strings:
        return None
    closer = common_start(found[3], text[found.end() :])
    onward = found[3].removeprefix(closer)
    opener, quote = common_end(found[1], onward), strings[3].removesuffix(found[3])
    assign_text = strings[2].removesuffix(quote)
    fields = FieldSyntax(opener, found[2], assign_text, quote, closer, onward.removesuffix(opener))
    if not found[2].strip() or not (closer.strip() or quote):
        return None  # Nothing would end a key, or a string.
    syntax = CallSyntax("", "", after_name=found[1].removesuffix(opener), fields=fields)
    counts = len({each[0] for each in _FIELDS.findall(_written(template, "D", _NUMBERS))}) > 1
    if counts and (index := re.search(r"\b[01]\b", syntax.after_name)):
        after_name = syntax.after_name[: index.start()] + INDEX + syntax.after_name[index.end() :]
        syntax = syntax._replace(after_name=after_name, first_index=int(index[0]))
    return syntax, re.compile(_FIELDS.pattern + re.escape(closer), re.DOTALL)


def _with_values(template: Template, syntax: CallSyntax, fields: FieldSyntax) -> CallSyntax:
    """Find how values other than strings are written, and what stands for no arguments."""
    start, end = (re.escape(x.replace(INDEX, str(syntax.first_index))) for x in syntax.frame)
    if found := re.search(rf"{start}(\s*){end}", _written(template, "C", {})):
        fields = fields._replace(empty=found[1])
    if fields.assign != fields.assign_text:
        values: list[Any] = [True, None, [7771], {"zqb": 7771}]
        texts = [_written(template, "C", {"zqa": value}).partition("zqa")[2] for value in values]
        assigns = [
            (type(value), text.partition(spaced_json(value) + fields.closer)[0])
            for value, text in zip(values, texts, strict=True)
            if spaced_json(value) + fields.closer in text
        ]
        fields = fields._replace(typed_assigns=tuple(x for x in assigns if x[1] != fields.assign))
    fields = fields._replace(cdata="<".join(CDATA) in _written(template, "C", {"zqa": "<"}))
    candidates = [
        syntax._replace(fields=fields._replace(nests=nests, python_types=types))
        for nests, types in product((False, True), _PYTHON_TYPES)
    ]
    agreeing = (each for each in candidates if _agrees(template, each, _OF_EACH_TYPE))
    return next(agreeing, candidates[0])
