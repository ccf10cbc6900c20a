"""Grammars, in llguidance's Lark notation, for forced calls and for JSON answers."""

import re
from collections.abc import Collection, Mapping, Sequence

from llguidance import LLMatcher
from llguidance.gbnf_to_lark import gbnf_to_lark

from warmfront.chat.base import UnsupportedError
from warmfront.chat.layout import ChatLayout
from warmfront.chat.schemas import Schema, choices_of, is_text, least_size, narrowed, property_of
from warmfront.chat.syntax import CALL_ID, INDEX, NAME, FieldSyntax, fill
from warmfront.chat.vocabulary import Piece
from warmfront.prompt.jsontext import Json, decode, encode

LONGEST_SHORTEST_VALUE = 32_768
"""In characters. A value that `max_tokens` cuts is finished at once, while other replies wait."""

# Fixed spacing, as history will be written. It also leaves no whitespace to ramble in.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_BLANK_RULES = {CALL_ID: "/[a-zA-Z0-9]{9}/", INDEX: "/[0-9]{1,3}/"}
_NOT_KEY_BY_KEY = {
    "allOf",
    "anyOf",
    "oneOf",
    "$ref",
    "minProperties",
    "maxProperties",
    "enum",
    "const",
}
_PLAIN_KEY = re.compile(r"[\w.$-]{1,100}")
_ANY_TEXT = "(?s:.*)"


def answer_grammar(layout: ChatLayout, schema: Schema, field: str) -> str:
    _check_size(schema, field)
    lead = _literal(layout.parse(layout.answer_lead))
    return f"start: {lead} answer\nanswer: {_json(schema, schema)}"


def gbnf_grammar(layout: ChatLayout, gbnf: str) -> str:
    try:
        rules = re.sub("(?m)^start:", "whole_answer:", gbnf_to_lark(gbnf))
    except Exception as error:  # The converter raises nothing finer.
        raise UnsupportedError(f"grammar: {str(error).splitlines()[0]}") from None
    return f"{rules}\nstart: {_literal(layout.parse(layout.answer_lead))} whole_answer"


def calls_grammar(
    layout: ChatLayout, inputs: Mapping[str, Schema], strict: Collection[str], *, parallel: bool
) -> str:
    """Calls to the tools whose schemas are `inputs`. Only `strict` ones are enforced in full."""
    syntax, writer = layout.calls, _GrammarRules(layout)
    start, end = syntax.frame
    calls = [
        f"{writer.framing(start, name)} {writer.arguments(schema, strict=name in strict)} "
        + writer.framing(end, name)
        for name, schema in inputs.items()
    ]
    # A model may part its calls in several ways, unless they share a list.
    loosely = syntax.arguments_key and not syntax.opener
    separator = "/\\n\\n?|; ?/" if loosely else writer.framing(syntax.separator)
    more = f"({separator} call)*" if parallel else ""
    opener, closer = map(writer.framing, (layout.call_lead + syntax.opener, syntax.closer))
    return writer.grammar(f"{opener} call {more} {closer}\ncall: {' | '.join(calls)}")


def input_grammar(layout: ChatLayout, schema: Schema) -> str:
    """The rest of a call: from the name's end where it has fields, else from before its JSON."""
    syntax, writer = layout.calls, _GrammarRules(layout)
    arguments = writer.arguments(schema, strict=True)
    before = writer.framing(syntax.after_name) if syntax.fields else '" "?'
    after = writer.framing("}" if syntax.arguments_key else syntax.tail)
    return writer.grammar(f"{before} {arguments} {after}")


def text_closer(fields: FieldSyntax | None) -> str:
    """What ends a string that is written bare, where any is."""
    if fields is None or len(fields.quote) == 1:
        return ""  # JSON's strings are Python's too.
    return fields.quote or fields.closer.rstrip()


class _GrammarRules:
    def __init__(self, layout: ChatLayout) -> None:
        self._layout = layout
        self._rules: list[str] = []

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def framing(self, text: str, name: str = "") -> str:
        parts = re.split(f"({'|'.join(_BLANK_RULES)})", text)
        return " ".join(
            _BLANK_RULES.get(part) or _literal(fill(self._layout.parse(part), {NAME: name}))
            for part in parts
        )

    def arguments(self, schema: Schema, *, strict: bool) -> str:
        schema = schema | {"type": "object"}
        _check_size(schema, "tools")
        schema = schema if strict else _enforceable(schema)
        fields, listed = self._layout.calls.fields, schema.get("properties")
        required = schema.get("required", [])
        if not (fields and isinstance(listed, dict) and isinstance(required, list)):
            return self._rule(_json(schema, schema, lenient=not strict))
        keys = list(dict.fromkeys([*listed, *map(str, required)]))
        if schema.keys() & _NOT_KEY_BY_KEY or not all(map(_PLAIN_KEY.fullmatch, keys)):
            # Such a schema holds only for the whole, so the arguments are one JSON object.
            return self._rule(_json(schema, schema, lenient=not strict))
        # `first` is the rest of the arguments where none came before, and `later` where some did.
        first, later = self.framing(fields.empty), ""
        for key in reversed(keys):
            field = self._rule(self._field(fields, key, schema, strict=strict))
            parted = f"{self.framing(fields.separator)} {field}"
            if key in required:
                first, later = self._rule(f"{field} {later}"), self._rule(f"{parted} {later}")
            else:
                first = self._rule(f"{field} {later} | {first}")
                later = self._rule(f"({parted})? {later}")
        return first

    def _field(self, fields: FieldSyntax, key: str, root: Schema, *, strict: bool) -> str:
        schema, closer = property_of(root, key), text_closer(fields)
        if not (closer and is_text(schema)):
            # References in a part lead into the whole, which so becomes one of its definitions.
            part = root["properties"].get(key, {})
            whole = {"$defs": {"whole": root}, "allOf": [part]}
            text = encode(whole).replace(b'"$ref":"#', b'"$ref":"#/$defs/whole')
            part = decode(text) if b'"$ref"' in encode(part) else {"allOf": [part]}
            value = self._rule(_json(part, root, lenient=not strict))
            starts = (self.framing(fields.opener + NAME + x, key) for x in fields.other_assigns)
            start = f"({' | '.join(starts)})"
            return f"{start} {value} {self.framing(fields.closer)}"
        start = self.framing(fields.opener + NAME + fields.assign_text + fields.quote, key)
        end = fields.quote + fields.closer
        if choices := choices_of(schema):
            return f"{start} ({' | '.join(_literal([x]) for x in choices)}) {self.framing(end)}"
        lead, *tags = self._layout.parse(closer)
        pattern = _escaped(closer.strip())
        if isinstance(lead, str) and not tags:
            text_rule = self._rule(f"/{_ANY_TEXT}{pattern}/", "[lazy]")
            return f"{start} {text_rule} {self.framing(end.removeprefix(closer))}"
        # A control token ends the text, in which nothing may spell the same.
        lead = lead if isinstance(lead, str) else ""
        name = f"TEXT{len(self._rules)}"
        self._rules.append(
            f"{name}: /{_ANY_TEXT}{_escaped(lead)}/ & ~/{_ANY_TEXT}{pattern}{_ANY_TEXT}/"
        )
        return f"{start} {name} {self.framing(end.removeprefix(lead))}"

    def _rule(self, body: str, attribute: str = "") -> str:
        name = f"rule{len(self._rules)}"
        self._rules.append(f"{name}{attribute}: {body}")
        return name


def _enforceable(schema: Schema) -> Schema:
    """As much of a schema as llguidance can hold a model to."""
    for each in (schema, narrowed(schema, schema, without=("pattern", "patternProperties"))):
        grammar = f"start: {_json(each, each, lenient=True)}"
        if not LLMatcher.validate_grammar_with_warnings(grammar)[0]:
            return each
    return {"type": "object"}


def _check_size(schema: Schema, field: str) -> None:
    if least_size(schema) > LONGEST_SHORTEST_VALUE:
        raise UnsupportedError(
            f"{field}: by its minItems and minLength, this schema allows no value under "
            f"{LONGEST_SHORTEST_VALUE} characters"
        )


def _json(schema: Json, root: Schema, *, lenient: bool = False) -> str:
    options = {"x-guidance": _SPACING | {"lenient": lenient}}
    return f"%json {encode(narrowed(schema, root) | options).decode()}"


def _literal(pieces: Sequence[Piece]) -> str:
    words = (f"<[{each}]>" if isinstance(each, int) else encode(each).decode() for each in pieces)
    return " ".join(words)


def _escaped(text: str) -> str:
    return "".join(each if each.isalnum() else f"\\x{{{ord(each):x}}}" for each in text)
