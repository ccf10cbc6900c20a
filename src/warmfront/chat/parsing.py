"""Turn a reply's text, as it arrives, into content blocks.

The blocks do not depend on where the text was split. Text that may still turn out to be a tag, a
call or a stop sequence is held back; a call is given out only when it is whole and well formed.
"""

import re
import secrets
from collections.abc import Callable, Collection, Sequence
from typing import Literal

import msgspec

from warmfront.apis.answer import BlockStart, BlockStop, Delta, Event, Stop
from warmfront.chat.syntax import THINK_CLOSE, THINK_OPEN, CallSyntax, spaced_json
from warmfront.prompt.jsontext import decode

Thinking = Literal["never", "maybe", "begun"]

_JSON_SIGNS = re.compile(r'\\.?|["{}]', re.DOTALL)


class ReplyParser:
    def __init__(
        self,
        syntax: CallSyntax,
        tool_names: Collection[str],
        *,
        thinking: Thinking = "never",
        stop_sequences: Sequence[str] = (),
        parallel_calls: bool = True,
    ) -> None:
        self.call_count = 0
        self.stop: Stop | None = None
        """Set when the text itself ends the reply."""
        self._opener, self._closer = syntax.opener.strip(), syntax.closer.strip()
        self._tool_names = tool_names
        self._stop_sequences = [sequence for sequence in stop_sequences if sequence]
        self._parallel_calls = parallel_calls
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
        self._object = _ObjectEnd(0)
        self._events: list[Event] = []

    @property
    def in_thought(self) -> bool:
        return self._state == self._thought

    @property
    def partial_call(self) -> str | None:
        """The JSON so far of a call that is being written."""
        return self._buffer[self._object.start :] if self._state == self._call else None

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

    def _opening(self) -> bool:
        start = self._buffer.lstrip()
        if start.startswith(THINK_OPEN):
            self._buffer, self._state = start.removeprefix(THINK_OPEN), self._thought
        elif THINK_OPEN.startswith(start) and not self._ended:
            return False
        else:
            self._state = self._text
        return True

    def _thought(self) -> bool:
        if not self._block_open:
            self._buffer = self._buffer.lstrip()
        thought, closed, rest = self._buffer.partition(THINK_CLOSE)
        if not closed and not self._ended:
            thought = thought[: len(thought) - _overlap(thought, THINK_CLOSE)]
        thought = thought.rstrip()
        self._send("thinking", thought)
        if not closed:
            self._buffer = self._buffer[len(thought) :]
            return False
        self._close_block()
        self._buffer, self._state, self._after_block = rest, self._text, True
        return True

    def _text(self) -> bool:
        if self._after_block:
            # Llama puts a semicolon between calls.
            self._buffer = self._buffer.lstrip(" \t\r\n;" if self.call_count else None)
        text, start = self._buffer, self._call_start()
        if start is not None:
            text = text[:start].rstrip()
            self._object = _ObjectEnd(start + len(self._opener) - len(text))
            self._state = self._call
        elif self._tool_names and not self._ended:
            text = text[: len(text) - _overlap(text, self._opener)].rstrip()
        self._take_text(len(text))
        return start is not None

    def _call_start(self) -> int | None:
        if not self._tool_names:
            return None
        if self._opener:
            return start if (start := self._buffer.find(self._opener)) >= 0 else None
        # With no tag to tell them apart, JSON after prose is an example and not a call.
        is_object = not self._after_text and self._buffer.lstrip().startswith("{")
        return self._buffer.index("{") if is_object else None

    def _call(self) -> bool:
        start = self._object.start
        if self._buffer[start:].lstrip()[:1] not in ("", "{"):
            return self._no_call()
        if (end := self._object.find(self._buffer)) is None:
            return self._ended and self._no_call()
        rest = self._buffer[end:].lstrip()
        if not rest.startswith(self._closer):
            if not self._closer.startswith(rest):
                return self._no_call()
            if not self._ended:
                return False
        if (call := _read_call(self._buffer[start:end], self._tool_names)) is None:
            return self._no_call()
        self._close_block()
        opening = BlockStart("tool_use", f"toolu_{secrets.token_hex(12)}", call[0])
        self._events += [opening, Delta(call[1]), BlockStop()]
        self.call_count += 1
        self._buffer, self._state = rest[len(self._closer) :], self._text
        self._after_block, self._after_text = True, False
        if not self._parallel_calls:
            self.stop = Stop("tool_use")
        return True

    def _no_call(self) -> bool:
        """The opener was only text. A later one may still start a call."""
        self._take_text(self._object.start + (not self._opener))
        self._state = self._text
        return True

    def _take_text(self, length: int) -> None:
        if not length:
            return
        text, self._buffer = self._unsent + self._buffer[:length], self._buffer[length:]
        self._after_block, self._after_text = False, True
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


class _ObjectEnd:
    """Finds where a JSON object ends in a growing text, reading each character once."""

    def __init__(self, start: int) -> None:
        self.start = self._position = start
        self._depth = 0
        self._in_string = False
        self._end: int | None = None

    def find(self, text: str) -> int | None:
        while self._end is None:
            sign = _JSON_SIGNS.search(text, self._position)
            if sign is None or sign[0] == "\\":
                self._position = sign.start() if sign else len(text)
                break
            self._position = sign.end()
            if sign[0] == '"':
                self._in_string = not self._in_string
            elif sign[0] in "{}" and not self._in_string:
                self._depth += 1 if sign[0] == "{" else -1
                self._end = None if self._depth else sign.end()
        return self._end


def _read_call(text: str, tool_names: Collection[str]) -> tuple[str, str] | None:
    """The name and the input's JSON, if the text is a call to a known tool."""
    try:
        call = msgspec.json.decode(text)  # Strict: NaN or half a surrogate pair makes it no call.
        name = call.pop("name", None)
        call.pop("type", None)
        # Any other key would be an argument in the wrong place, and lost.
        arguments = call.get("arguments", call.get("parameters")) if call else {}
        if isinstance(arguments, str):
            arguments = decode(arguments)
        if isinstance(name, str) and name in tool_names and isinstance(arguments, dict):
            return name, spaced_json(arguments)
    except (ValueError, RecursionError):
        pass
    return None


def _overlap(text: str, tag: str) -> int:
    """The length of the longest end of `text` that could grow into `tag`."""
    at = max(0, len(text) - len(tag) + 1)
    while tag and (at := text.find(tag[0], at)) >= 0:
        if tag.startswith(text[at:]):
            return len(text) - at
        at += 1
    return 0
