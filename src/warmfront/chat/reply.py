"""One reply: logits in, tokens and content blocks out."""

import codecs
import re
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from warmfront.apis.answer import Event, Stop
from warmfront.chat.base import ReplyOptions, UnsupportedError
from warmfront.chat.constraint import Constraint, TokenIndex
from warmfront.chat.content import read_shown_tools
from warmfront.chat.grammar import Schema, answer_grammar, calls_grammar, input_grammar
from warmfront.chat.layout import ChatLayout
from warmfront.chat.parsing import ReplyParser, Thinking
from warmfront.chat.rendering import ends_in_prefill
from warmfront.chat.sampling import Sampler
from warmfront.chat.syntax import THINK_CLOSE, THINK_OPEN
from warmfront.engine.base import Logits
from warmfront.prompt.model import Prompt, PromptError

_LazyIndex = Callable[[], TokenIndex]
_CALL_START = re.compile(r'\s*\{\s*"name":\s*"([\w-]+)",\s*"(?:arguments|parameters)":')


def will_think(layout: ChatLayout, options: ReplyOptions) -> bool:
    """A forced call starts at once, as in the Messages API."""
    return layout.thinks and options.thinking and options.tool_choice in ("auto", "none")


class SampledReply:
    """A `Reply`."""

    def __init__(
        self, prompt: Prompt, options: ReplyOptions, layout: ChatLayout, index: _LazyIndex
    ) -> None:
        self._layout, self._vocabulary = layout, layout.vocabulary
        self._sampler = Sampler(options)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._thinking_left = options.thinking_budget_tokens
        self._forced_tokens: deque[int] = deque()
        """Tokens to write whatever the logits say."""

        tools = _callable_tools(prompt, options)
        self._forced = options.tool_choice in ("any", "tool")
        self._constraint = _constraint(tools, options, layout, index)
        self._strict = {
            name: tool["input_schema"] for name, tool in tools.items() if tool.get("strict")
        }
        self._index = index() if self._strict and not self._constraint else None
        self._call_constraint: Constraint | None = None
        self._calls_seen = 0

        prefill = ends_in_prefill(prompt, layout)
        self._drop_space = layout.reply_starts_with_space and not prefill
        thinking: Thinking = "never"
        if will_think(layout, options) and not prefill:
            thinking = "begun" if layout.opens_thought else "maybe"
        self._may_open_thought = thinking == "maybe" and self._constraint is not None
        self._parser = ReplyParser(
            layout.calls,
            tools,
            thinking=thinking,
            stop_sequences=() if self._constraint else options.stop_sequences,
            parallel_calls=options.parallel_calls and options.tool_choice != "tool",
        )
        opener, closer = (_controls(tag) for tag in layout.call_frame)
        think, unthink = (_controls(tag) if layout.thinks else [] for tag in layout.thought_frame)
        self._call_tags = opener + closer
        self._silent = self._vocabulary.special_ids - {*opener, *closer, *think, *unthink}
        self._banned = (think + unthink if thinking == "never" else []) + (
            opener if options.tool_choice == "none" else []
        )

    def step(self, logits: Logits, *, last: bool) -> tuple[int, list[Event]]:
        logits = logits[: self._vocabulary.size]
        if self._constraint and self._parser.call_count and self._parser.partial_call is None:
            # A model that wants to write anything but another call has made its calls.
            token_id = self._sampler.choose(logits)
            if token_id in self._vocabulary.stop_ids or not self._constraint.advance(token_id):
                return token_id, [*self._parser.finish(flush=False), Stop("tool_use")]
        elif (token_id := self._choose(logits)) in self._vocabulary.stop_ids:
            return token_id, self._finish(complete=True)
        events = self._read(token_id)
        if self._parser.stop or (self._constraint and self._constraint.exhausted):
            events += self._finish(complete=True)
        elif last:
            events += self._cut_short()
        elif self._index:
            self._follow_strict_call(self._index)
        return token_id, events

    def _choose(self, logits: Logits) -> int:
        if self._may_open_thought:
            # A grammar would rule a thought out, so ask the model first whether it wants one.
            self._may_open_thought = False
            self._write(THINK_OPEN)
            if logits.argmax() != self._forced_tokens[0]:
                self._forced_tokens.clear()
        if self._parser.in_thought and not self._forced_tokens:
            if (token_id := self._think(logits)) is not None:
                return token_id
            self._write(f"\n{THINK_CLOSE}\n\n")
        if self._forced_tokens:
            return self._forced_tokens.popleft()
        if self._banned:
            logits[self._banned] = -np.inf
        if (constraint := self._constraint or self._call_constraint) is None:
            return self._sampler.choose(logits)
        constraint.restrict(logits)
        token_id = self._sampler.choose(logits)
        constraint.advance(token_id)
        return token_id

    def _think(self, logits: Logits) -> int | None:
        """The thought's next token, or None if it must be closed for the answer to begin."""
        if self._thinking_left is not None:
            self._thinking_left -= 1
            if self._thinking_left < 0:
                return None
        token_id = self._sampler.choose(logits)
        return None if self._constraint and token_id in self._vocabulary.stop_ids else token_id

    def _write(self, framing: str) -> None:
        self._forced_tokens += self._vocabulary.encode(self._vocabulary.parse(framing))

    def _read(self, token_id: int) -> list[Event]:
        if token_id in self._silent:
            return []
        text = self._decoder.decode(self._vocabulary.token_bytes(token_id))
        if self._drop_space:
            text, self._drop_space = text.removeprefix(" "), False
        if not (self._constraint and self._parser.in_thought):
            return self._parser.feed(text)
        # A token may run past the thought's end, and the grammar never saw that part.
        events = []
        for letter in text:
            events += self._parser.feed(letter) if self._parser.in_thought else []
        return events

    def _follow_strict_call(self, index: TokenIndex) -> None:
        """Once the model has named a strict tool of its own accord, hold it to the schema."""
        if self._call_constraint:
            if self._call_constraint.exhausted:
                self._call_constraint = None
            return
        start = _CALL_START.match(self._parser.partial_call or "")
        if start and start[1] in self._strict and self._calls_seen <= self._parser.call_count:
            self._calls_seen = self._parser.call_count + 1
            with suppress(UnsupportedError):
                constraint = Constraint(index, {"tools": input_grammar(self._strict[start[1]])})
                written = self._vocabulary.encode([start.string[start.end() :]])
                if all(map(constraint.advance, written)) and not constraint.exhausted:
                    self._call_constraint = constraint

    def _cut_short(self) -> list[Event]:
        """Out of tokens: end constrained JSON validly, and let the stop reason tell."""
        if not self._constraint or self._parser.in_thought or self._forced_tokens:
            return self._finish(complete=False)
        if self._constraint.satisfied:
            return self._finish(complete=self._forced)
        if self._parser.call_count:
            return [*self._parser.finish(flush=False), Stop("max_tokens")]
        ending = self._constraint.ending(self._call_tags)
        return [event for each in ending for event in self._read(each)] + self._finish(
            complete=False
        )

    def _finish(self, *, complete: bool) -> list[Event]:
        # Bytes of an unfinished character stay in the decoder, and are dropped.
        events = self._parser.finish()
        if (stop := self._parser.stop) and (complete or stop.reason == "stop_sequence"):
            return [*events, stop]
        if not complete:
            return [*events, Stop("max_tokens")]
        return [*events, Stop("tool_use" if self._parser.call_count else "end_turn")]


def _controls(pieces: list[str | int]) -> list[int]:
    return [piece for piece in pieces if isinstance(piece, int)]


def _callable_tools(prompt: Prompt, options: ReplyOptions) -> dict[str, Schema]:
    tools = {} if options.tool_choice == "none" else read_shown_tools(prompt)
    if options.tool_choice == "tool":
        if options.tool_name not in tools:
            raise PromptError(f"tool_choice.name: Tool {options.tool_name!r} not found in tools")
        return {options.tool_name: tools[options.tool_name]}
    if options.tool_choice == "any" and not tools:
        raise PromptError("tool_choice: 'any' may only be specified while providing tools")
    return tools


def _constraint(
    tools: dict[str, Schema], options: ReplyOptions, layout: ChatLayout, index: _LazyIndex
) -> Constraint | None:
    forced = options.tool_choice in ("any", "tool")
    if not forced and options.output_schema is None:
        return None
    inputs: dict[str, Schema] = {
        name: tool["input_schema"] if forced or tool.get("strict") else {}
        for name, tool in tools.items()
    }
    grammars = {}
    if not forced and options.output_schema is not None:
        grammars["output_config.format.schema"] = answer_grammar(options.output_schema)
    if inputs:
        grammars["tools"] = calls_grammar(
            layout.vocabulary, layout.calls, inputs, parallel=options.parallel_calls
        )
    return Constraint(index(), grammars)
