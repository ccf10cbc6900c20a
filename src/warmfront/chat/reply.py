"""One reply: how each token is to be chosen, and the content blocks that the tokens make."""

import codecs
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from warmfront.apis.answer import Event, Stop
from warmfront.chat.base import ReplyOptions, UnsupportedError
from warmfront.chat.constraint import Constraint, TokenIndex
from warmfront.chat.content import read_shown_tools
from warmfront.chat.framing import ASSISTANT
from warmfront.chat.grammar import (
    answer_grammar,
    calls_grammar,
    gbnf_grammar,
    input_grammar,
    text_closer,
)
from warmfront.chat.layout import ChatLayout
from warmfront.chat.parsing import ReplyParser, Thinking
from warmfront.chat.rendering import last_kind
from warmfront.chat.sampling import Sampler
from warmfront.chat.schemas import Schema
from warmfront.chat.syntax import THOUGHTS
from warmfront.engine.choice import Choice
from warmfront.prompt.model import Prompt, PromptError

_LazyIndex = Callable[[], TokenIndex]


def will_think(layout: ChatLayout, options: ReplyOptions) -> bool:
    """A forced call starts at once, as in the Messages API."""
    return bool(layout.thought) and options.thinking and options.tool_choice in ("auto", "none")


class SampledReply:
    """A `Reply`."""

    def __init__(
        self,
        prompt: Prompt,
        options: ReplyOptions,
        layout: ChatLayout,
        index: _LazyIndex,
        sampler: Sampler,
    ) -> None:
        self._layout, self._vocabulary = layout, layout.vocabulary
        self._sampler = sampler
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._thinking_left = options.thinking_budget_tokens
        self._forced_tokens: deque[int] = deque()
        """Tokens to write whatever the logits say."""
        self._choice = Choice()
        self._tokens_owed, self._top_logprobs = options.min_tokens, options.top_logprobs

        tools = _callable_tools(prompt, options)
        self._forced = options.tool_choice in ("any", "tool")
        self._is_json = options.grammar is None
        inputs = {name: tool["input_schema"] for name, tool in tools.items()}
        self._strict = {name: inputs[name] for name, tool in tools.items() if tool.get("strict")}
        self._constraint = _constraint(inputs, self._strict, options, layout, index)
        self._index = index() if self._strict and not self._constraint else None
        self._call_constraint: Constraint | None = None
        self._calls_seen = 0

        after = last_kind(prompt, layout)
        self._drop_space = layout.reply_starts_with_space and after != ASSISTANT
        self._thinks = will_think(layout, options) and after != ASSISTANT
        thinking: Thinking = "maybe" if layout.thought and after != ASSISTANT else "never"
        if self._thinks and layout.opens_thought(after):
            thinking = "begun"
        self._may_open_thought = self._thinks and thinking == "maybe" and bool(self._constraint)

        calls, self._thought = layout.calls, layout.thought or THOUGHTS[0]
        fields = [each for each in calls.fields or () if isinstance(each, str)]
        self._call_tags = self._controls(calls.tail, calls.closer, calls.opener, calls.separator)
        self._call_tags += self._controls(*calls.frame, *fields, layout.answer_lead)
        thought_tags = (
            self._controls(*self._thought) if layout.thought and not options.is_raw else []
        )
        if self._thought.header_end:
            # The same tokens frame every part, so none can be ruled out.
            self._call_tags, thought_tags = self._call_tags + thought_tags, []
        lead, tail = ("", "") if options.is_raw else layout.answer_frame
        tags = {
            *self._call_tags,
            *thought_tags,
            *self._controls(lead, tail),
        } - self._vocabulary.stop_ids
        self._silent = self._vocabulary.special_ids - tags
        self._foreign = {*self._vocabulary.control_ids.values()} - tags
        # Where a thought's tags are made of tokens that frame other things too, those stay free.
        shared = {*self._call_tags, *self._controls(lead, tail)}
        self._thought_tags = [each for each in thought_tags if each not in shared]
        self._ends = [each for each in self._vocabulary.stop_ids if each < self._vocabulary.size]
        no_calls = options.tool_choice == "none" and not self._thought.header_end
        self._banned = self._controls(calls.opener + calls.head)[:1] if no_calls else []
        hidden = tags & self._vocabulary.special_ids
        self._parser = ReplyParser(
            calls,
            inputs,
            thought=self._thought,
            thinking=thinking,
            stop_sequences=() if self._constraint else options.stop_sequences,
            parallel_calls=options.parallel_calls and options.tool_choice != "tool",
            held=inputs if self._constraint else self._strict,
            frame=("" if after == ASSISTANT else lead, tail),
            hidden=[self._vocabulary.token_bytes(each).decode() for each in hidden],
        )

    def choice(self) -> Choice:
        self._choice = self._sampler.choice() if self._is_between_calls() else self._next_choice()
        choice = self._choice
        choice.vocabulary, choice.top_logprobs = self._vocabulary.size, self._top_logprobs
        # A grammar may leave nothing but the end.
        if self._tokens_owed > 0 and not self._constraint and choice.allowed is None:
            choice.banned = [*choice.banned, *self._ends]
        self._tokens_owed -= 1
        return choice

    def take(self, token_id: int, *, last: bool) -> tuple[int, list[Event]]:
        if self._constraint and self._is_between_calls():
            # A model that wants to write anything but another call has made its calls.
            self._sampler.note(token_id)
            if token_id in self._vocabulary.stop_ids or not self._constraint.advance(token_id):
                return token_id, [*self._parser.finish(flush=False), Stop("tool_use")]
        elif (token_id := self._accept(token_id)) in self._vocabulary.stop_ids:
            return token_id, self._finish(complete=True)
        elif token_id in self._foreign and self._parser.call_count and not self._parser.call:
            # The model has gone on to the framing of a result.
            return token_id, self._finish(complete=True)
        events = self._read(token_id)
        if self._parser.stop or (self._constraint and self._constraint.exhausted):
            events += self._finish(complete=True)
        elif last:
            events += self._cut_short()
        elif self._index:
            self._follow_strict_call(self._index)
        return token_id, events

    def forced(self) -> list[int]:
        constraint = self._constraint or self._call_constraint
        if self._forced_tokens or constraint is None or self._parser.in_thought:
            return list(self._forced_tokens)
        return constraint.forced()

    def _is_between_calls(self) -> bool:
        return bool(self._constraint and self._parser.call_count and self._parser.call is None)

    def _next_choice(self) -> Choice:
        if self._parser.in_thought and not self._forced_tokens:
            if self._thinking_left is None:
                return self._sampler.choice()
            self._thinking_left -= 1
            if self._thinking_left >= 0:
                return self._sampler.choice()
            self._write(self._layout.thought_end)
        if self._forced_tokens:
            return Choice(given=self._forced_tokens[0])
        choice = self._sampler.choice()
        if constraint := self._constraint or self._call_constraint:
            choice.allowed = constraint.allowed()
        else:
            # The first tag opens a thought, which only the start of a reply may do.
            may_think = self._thinks and self._parser.at_opening
            choice.banned = self._banned + self._thought_tags[may_think:]
        if self._may_open_thought:
            # The grammar rules a thought out, so it is opened if the model wants one most.
            self._may_open_thought = False
            choice.if_likeliest = self._encode(self._thought.opener)[0]
        return choice

    def _accept(self, token_id: int) -> int:
        """The token that the reply goes on with, given the one that was chosen."""
        if token_id == self._choice.if_likeliest:
            self._write(self._thought.opener)
        if self._forced_tokens:
            return self._forced_tokens.popleft()
        self._sampler.note(token_id)
        if not self._parser.in_thought:
            if constraint := self._constraint or self._call_constraint:
                constraint.advance(token_id)
        elif self._constraint and token_id in self._vocabulary.stop_ids:
            # The answer is still owed, so close the thought instead.
            self._write(self._layout.thought_end)
            return self._forced_tokens.popleft()
        return token_id

    def _write(self, framing: str) -> None:
        self._forced_tokens += self._encode(framing)

    def _encode(self, framing: str) -> list[int]:
        return self._vocabulary.encode(self._vocabulary.parse(framing))

    def _controls(self, *framings: str) -> list[int]:
        return [x for each in framings for x in self._layout.parse(each) if isinstance(x, int)]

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
        name, text = (self._parser.call and self._parser.call.named()) or ("", "")
        if name in self._strict and self._calls_seen <= self._parser.call_count:
            self._calls_seen = self._parser.call_count + 1
            with suppress(UnsupportedError):
                grammars = {"tools": input_grammar(self._layout, self._strict[name])}
                constraint = Constraint(index, grammars, all_json=not self._layout.calls.fields)
                written = self._encode(text)
                if all(map(constraint.advance, written)) and not constraint.exhausted:
                    self._call_constraint = constraint

    def _cut_short(self) -> list[Event]:
        """Out of tokens: end constrained JSON validly, and let the stop reason tell."""
        if (
            not (self._constraint and self._is_json)
            or self._parser.in_thought
            or self._forced_tokens
        ):
            return self._finish(complete=False)
        if self._constraint.satisfied:
            return self._finish(complete=self._forced)
        if self._parser.call_count:
            return [*self._parser.finish(flush=False), Stop("max_tokens")]
        closer = self._encode(text_closer(self._layout.calls.fields))
        events: list[Event] = []
        for token_id in self._constraint.ending(self._call_tags, closer):
            events += self._read(token_id)
            if self._parser.call_count:  # The grammar might lead on into further calls.
                return [*events, *self._parser.finish(flush=False), Stop("max_tokens")]
        if self._forced and not self._constraint.satisfied:
            return [*events, *self._parser.finish(flush=False), Stop("max_tokens")]
        return events + self._finish(complete=False)

    def _finish(self, *, complete: bool) -> list[Event]:
        # Bytes of an unfinished character stay in the decoder, and are dropped.
        events = self._parser.finish()
        if (stop := self._parser.stop) and (complete or stop.reason == "stop_sequence"):
            return [*events, stop]
        if not complete:
            return [*events, Stop("max_tokens")]
        return [*events, Stop("tool_use" if self._parser.call_count else "end_turn")]


def _callable_tools(prompt: Prompt, options: ReplyOptions) -> dict[str, Schema]:
    tools = {} if options.tool_choice == "none" else read_shown_tools(prompt)
    if options.allowed_tools is not None:
        tools = {name: tool for name, tool in tools.items() if name in options.allowed_tools}
    if options.tool_choice == "tool":
        if options.tool_name not in tools:
            raise PromptError(f"tool_choice.name: Tool {options.tool_name!r} not found in tools")
        return {options.tool_name: tools[options.tool_name]}
    if options.tool_choice == "any" and not tools:
        raise PromptError("tool_choice: 'any' may only be specified while providing tools")
    return tools


def _constraint(
    inputs: dict[str, Schema],
    strict: dict[str, Schema],
    options: ReplyOptions,
    layout: ChatLayout,
    index: _LazyIndex,
) -> Constraint | None:
    grammars = {}
    if options.tool_choice not in ("any", "tool"):
        if options.grammar is not None:
            grammars["grammar"] = gbnf_grammar(layout, options.grammar)
        elif options.output_schema is not None:
            field = "output_config.format.schema"
            grammars[field] = answer_grammar(layout, options.output_schema, field)
        else:
            return None
    if inputs:
        grammars["tools"] = calls_grammar(layout, inputs, strict, parallel=options.parallel_calls)
    return Constraint(index(), grammars, all_json=not layout.calls.fields)
