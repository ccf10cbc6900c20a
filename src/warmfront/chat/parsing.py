"""Turn a reply's text, as it arrives, into content blocks.

The blocks do not depend on where the text was split. Text that may still turn out to be a tag, a
call or a stop sequence is held back; a call is given out only when it is whole and well formed.
"""

import re
import secrets
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Literal

from warmfront.apis.answer import BlockStart, BlockStop, Delta, Event, Stop
from warmfront.chat.call_reader import CallReader, MalformedError
from warmfront.chat.schemas import Schema
from warmfront.chat.syntax import BLANKS, OWN_ID_PREFIX, THOUGHTS, CallSyntax, ThoughtSyntax

Thinking = Literal["never", "maybe", "begun"]

_RECIPIENT = re.compile(r"to=(?:functions\.)?([\w-]+)")
_HEADER_STARTS = ("<|", "to=")


class ReplyParser:
    def __init__(
        self,
        syntax: CallSyntax,
        tools: Mapping[str, Schema],
        *,
        thought: ThoughtSyntax = THOUGHTS[0],
        thinking: Thinking = "never",
        stop_sequences: Sequence[str] = (),
        parallel_calls: bool = True,
        held: Collection[str] = (),
        hidden: Collection[str] = (),
        frame: tuple[str, str] = ("", ""),
    ) -> None:
        """`tools` are schemas by name, and a grammar writes the calls of those that are `held`.

        `hidden` are the control tokens of the syntax, which are left out where they fit nothing.
        `frame` is what the model writes before an answer and after it, which is no part of it.
        """
        self.call_count = 0
        self.stop: Stop | None = None
        """Set when the text itself ends the reply."""
        self.call: CallReader | None = None
        """The call that is being written."""
        self._syntax, self._thought_syntax = syntax, thought
        self._tools, self._held = tools, held
        self._call_tag = next(iter(BLANKS.split(syntax.opener + syntax.head)[0].split()), "")
        self._lead, self._tail = frame
        self._hidden = re.compile("|".join(map(re.escape, hidden)) or "(?!)")
        self._stop_sequences = [sequence for sequence in stop_sequences if sequence]
        self._parallel_calls = parallel_calls
        self._opening = self._header if thought.header_end else self._thought_or_text
        states = {"never": self._text, "maybe": self._opening, "begun": self._thought}
        self._state: Callable[[], bool] = states[thinking]
        """Each state uses what it can of the buffer, and says whether to go on at once."""
        self._buffer = ""
        self._unsent = ""
        """Text that may be the start of a stop sequence."""
        self._ended = False
        self._block_open = False
        self._after_block = False
        self._after_text = False
        self._call_tag_end = 0
        self._events: list[Event] = []

    @property
    def in_thought(self) -> bool:
        return self._state == self._thought

    @property
    def at_opening(self) -> bool:
        """Whether a thought may still begin."""
        return self._state == self._opening

    def feed(self, text: str) -> list[Event]:
        self._buffer += text
        while self.stop is None and self._state():
            pass
        events, self._events = self._events, []
        return events

    def finish(self, *, flush: bool = True) -> list[Event]:
        """Give out what was held back, and close the open block."""
        self._ended = True
        events = self.feed("") if flush else []
        self._close_block()
        return events + self._events

    def _thought_or_text(self) -> bool:
        start, opener = self._buffer.lstrip(), self._thought_syntax.opener
        if start.startswith(opener):
            self._buffer, self._state = start.removeprefix(opener), self._thought
        elif opener.startswith(start) and not self._ended:
            return False
        else:
            self._state = self._text
        return True

    def _header(self) -> bool:
        """Names the channel of the next part, or the tool that it goes to."""
        syntax = self._thought_syntax
        start = self._buffer.lstrip()
        self._state = self._text
        if not any(start.startswith(tag) or tag.startswith(start) for tag in _HEADER_STARTS):
            return True
        header, ended, rest = start.partition(syntax.header_end)
        if not ended:
            self._state = self._header
            return False
        self._buffer, recipient = rest, _RECIPIENT.search(header)
        if recipient and recipient[1] in self._tools:
            self._begin_call(0, name=recipient[1])
        elif syntax.opener.removesuffix(ended) in header:
            self._close_block()
            self._state = self._thought
        return True

    def _thought(self) -> bool:
        syntax = self._thought_syntax
        if not self._block_open:
            self._buffer = self._buffer.lstrip()
        thought, closed, rest = self._buffer.partition(syntax.closer)
        if not closed and (not self._ended or syntax.header_end):
            thought = thought[: len(thought) - _overlap(thought, syntax.closer)]
        thought = thought.rstrip()
        self._send("thinking", self._hidden.sub("", thought))
        if not closed:
            self._buffer = self._buffer[len(thought) :]
            return False
        self._close_block()
        self._buffer, self._after_block = rest, True
        self._state = self._header if syntax.header_end else self._text
        return True

    def _text(self) -> bool:
        if self._after_block:
            # Llama puts a semicolon between calls.
            self._buffer = self._buffer.lstrip(" \t\r\n;" if self.call_count else None)
        if self._thought_syntax.header_end:
            return self._text_up_to_header()
        if self._lead:
            start_of_text = self._buffer.lstrip(" ")
            if self._lead.startswith(start_of_text) and not self._ended:
                return False
            if start_of_text.startswith(self._lead):
                self._buffer = start_of_text.removeprefix(self._lead)
            self._lead = ""
        if self._ended:
            self._buffer = self._buffer.removesuffix(self._tail)
        text, start = self._buffer, self._call_start()
        if start is not None:
            text = text[:start].rstrip()
            self._begin_call(start + (len(self._call_tag) or 1) - len(text))
        elif self._tools and not self._ended:
            text = text[: len(text) - _overlap(text, self._call_tag)].rstrip()
        if start is None and self._tail and not self._ended:
            text = text[: len(self._buffer) - _overlap(self._buffer, f"{self._tail}\0")]
        self._take_text(len(text))
        return start is not None

    def _text_up_to_header(self) -> bool:
        closer = self._thought_syntax.closer
        text, closed, _ = self._buffer.partition(closer)
        self._take_text(len(text) - (0 if closed else _overlap(text, closer)))
        if closed:
            self._buffer, self._state = self._buffer.removeprefix(closer), self._header
        return bool(closed)

    def _call_start(self) -> int | None:
        if not self._tools:
            return None
        if self._call_tag:
            return start if (start := self._buffer.find(self._call_tag)) >= 0 else None
        # With no tag to tell them apart, JSON after prose is an example and not a call.
        is_object = not self._after_text and self._buffer.lstrip().startswith("{")
        return self._buffer.index("{") if is_object else None

    def _begin_call(self, tag_end: int, *, first: bool = True, name: str = "") -> None:
        self.call = CallReader(self._syntax, self._tools, self._held, first=first, name=name)
        self._call_tag_end, self._state = tag_end, self._in_call

    def _in_call(self) -> bool:
        assert self.call is not None
        call = self.call
        try:
            if not call.read(self._buffer, ended=self._ended):
                return False
        except MalformedError:
            # The tag was only text. A later one may still start a call.
            self.call, self._state = None, self._text
            self._take_text(self._call_tag_end)
            return True
        self.call, self._buffer, self._state = None, call.rest, self._text
        if call.arguments is None:
            return True
        self._close_block()
        opening = BlockStart("tool_use", OWN_ID_PREFIX + secrets.token_hex(12), call.name)
        self._events += [opening, Delta(call.arguments), BlockStop()]
        self.call_count += 1
        self._after_block, self._after_text = True, False
        if not self._parallel_calls:
            self.stop = Stop("tool_use")
        elif self._syntax.opener or self._syntax.closer:
            self._begin_call(0, first=False)
        return True

    def _take_text(self, length: int) -> None:
        text, self._buffer = self._hidden.sub("", self._buffer[:length]), self._buffer[length:]
        if not text:
            return
        text, self._after_block, self._after_text = self._unsent + text, False, True
        found = [
            (at + len(each), at, each)
            for each in self._stop_sequences
            if (at := text.find(each)) >= 0
        ]
        if found:
            _, at, sequence = min(found)
            self.stop, self._unsent = Stop("stop_sequence", sequence), ""
        else:
            at = len(text) - max((_overlap(text, each) for each in self._stop_sequences), default=0)
            self._unsent = text[at:]
        self._send("text", text[:at])

    def _send(self, kind: Literal["text", "thinking"], text: str) -> None:
        if not text:
            return
        if not self._block_open:
            self._events.append(BlockStart(kind))
            self._block_open = True
        self._events.append(Delta(text))

    def _close_block(self) -> None:
        self._send("text", self._unsent)
        self._unsent = ""
        if self._block_open:
            self._events.append(BlockStop())
            self._block_open = False


def _overlap(text: str, tag: str) -> int:
    """The length of the longest end of `text` that could grow into `tag`."""
    at = max(0, len(text) - len(tag) + 1)
    while tag and (at := text.find(tag[0], at)) >= 0:
        if tag.startswith(text[at:]):
            return len(text) - at
        at += 1
    return 0
