"""Write a prompt in a model's layout, one span for each block."""

from collections.abc import Sequence
from hashlib import sha256
from itertools import chain, takewhile

from warmfront.chat import content
from warmfront.chat.framing import ASSISTANT, MID_SYSTEM, RESULT, START, SYSTEM, TOOL, USER
from warmfront.chat.layout import REPLY, THINKING_REPLY, THOUGHT, ChatLayout, Gaps
from warmfront.chat.syntax import PLAIN_TOOLS, spaced_json
from warmfront.chat.vocabulary import Piece, Vocabulary
from warmfront.prompt.jsontext import encode
from warmfront.prompt.model import Block, Prompt, PromptError

Span = list[Piece]

_KINDS = {"user": USER, "assistant": ASSISTANT, "system": MID_SYSTEM}
_THOUGHTS = ("thinking", "redacted_thinking")


class SpanRendering:
    """A `Rendering`."""

    def __init__(self, spans: list[Span], vocabulary: Vocabulary) -> None:
        self._spans = spans
        self._vocabulary = vocabulary
        running = sha256(b"warmfront-spans-v1")
        self.digests: list[bytes] = []
        for span in spans[:-1]:
            running.update(encode(span))
            self.digests.append(running.digest())

    @property
    def min_tokens(self) -> int:
        pieces = list(chain.from_iterable(self._spans))
        texts = [len(piece) for piece in pieces if isinstance(piece, str)]
        return len(pieces) - len(texts) + sum(texts) // self._vocabulary.longest_token_chars

    def tokenize(self, first_span: int = 0) -> list[list[int]]:
        before = next((span[-1] for span in reversed(self._spans[:first_span]) if span), None)
        ids = []
        for span in self._spans[first_span:]:
            ids.append(self._vocabulary.encode(span, before))
            before = span[-1] if span else before
        return ids


def render(prompt: Prompt, layout: ChatLayout, *, thinking: bool) -> SpanRendering:
    tools = content.read_tools(prompt)
    referable = content.read_all_tools(prompt) if prompt.deferred_tools else tools
    blocks = prompt.blocks[len(tools) :]
    system = [_system_text(block) for block in takewhile(_is_system, blocks)]
    writer = _SpanWriter(layout, layout.gaps(tools=bool(tools), system=any(system)))
    syntax = layout.native_tools.definitions if layout.native_tools else PLAIN_TOOLS
    spans = writer.head([syntax.spell(tool) for tool in tools.values()], system)
    turns = [writer.block(block, referable) for block in blocks[len(system) :]]
    if not any(turns):
        raise PromptError("messages: at least one message with content is required")
    return SpanRendering([*spans, *turns, writer.reply(thinking)], layout.vocabulary)


def ends_in_prefill(prompt: Prompt, layout: ChatLayout) -> bool:
    """Whether the reply continues an assistant's turn."""
    for block in reversed(prompt.blocks):
        if block.kind in _THOUGHTS:
            if layout.thinks and content.read_thought(block):
                return True
        elif block.kind != "text" or block.content["text"]:
            return bool(block.role == "assistant")
    return False


def _is_system(block: Block) -> bool:
    return block.role == "system"


def _system_text(block: Block) -> str:
    content.check_role(block)
    return content.read_text(block.content, block.path)


class _SpanWriter:
    """Each method returns a block's span. The next turn may still add its closing framing."""

    def __init__(self, layout: ChatLayout, gaps: Gaps) -> None:
        self._layout = layout
        self._gaps = gaps
        self._kind = START
        self._span: Span = []
        self._last_char = ""
        """Of the open turn's content so far. Empty at its start."""
        self._pending_space = ""
        """Whitespace that is written only if more content follows in this turn."""

    def head(self, tools: list[str], system: list[str]) -> list[Span]:
        native, kind = self._layout.native_tools, self._layout.written_as[SYSTEM]
        if tools and native and native.after_system:
            # The first tool is complete only after the system text, so its span holds that too.
            before = [self._text(kind, text) for text in system]
            spans = [self._alone(TOOL, tool) for tool in tools]
            spans[0][:0] = chain.from_iterable(before)
            return spans + [[] for _ in system]
        if native:
            spans = [self._alone(TOOL, tool) for tool in tools]
        else:
            intro = self._layout.tools_intro
            spans = [
                self._framed(kind, [*intro, "\n", tool] if at == 0 else [tool])
                for at, tool in enumerate(tools)
            ]
        return spans + [self._text(kind, text) for text in system]

    def block(self, block: Block, tools: content.Tools) -> Span:
        kind = self._layout.written_as[_KINDS[block.role]]
        if block.kind == "text":
            return self._text(kind, block.content["text"])
        content.check_role(block)
        if block.kind == "tool_use":
            opener, closer = self._layout.call_frame
            call = self._layout.calls.spell(*content.read_call(block))
            return self._framed(kind, [*opener, call, *closer])
        if block.kind == "tool_result":
            return self._result(content.read_result(block, tools))
        if block.kind in _THOUGHTS:
            return self._thought(content.read_thought(block))
        return self._text(kind, content.read_text(block.content, block.path))

    def reply(self, thinking: bool) -> Span:
        if self._kind == ASSISTANT:
            return []
        return self._turn(ASSISTANT, THINKING_REPLY if thinking else REPLY)

    def _turn(self, kind: str, target: str) -> Span:
        gap = self._gaps[self._kind, target]
        self._span += gap.closing
        self._span = list(gap.opening)
        self._kind, self._last_char, self._pending_space = kind, "", ""
        return self._span

    def _next_span(self, kind: str, target: str | None = None) -> Span:
        if kind != self._kind:
            return self._turn(kind, target or kind)
        self._span = []
        return self._span

    def _text(self, kind: str, text: str) -> Span:
        if not text:
            return []
        span, trim = self._next_span(kind), self._layout.trims[kind]
        if not self._last_char:
            text = text.lstrip(trim.left)
        elif self._pending_space or self._last_char.isspace() or text[0].isspace():
            text = self._pending_space + text
        elif kind != ASSISTANT:
            # Only an assistant's blocks run on in mid-sentence: around citations, after a prefill.
            text = f"\n\n{text}"
        kept = text.rstrip(trim.right)
        self._pending_space = text[len(kept) :]
        if kept:
            span.append(kept)
            self._last_char = kept[-1]
        return span

    def _framed(self, kind: str, pieces: Sequence[Piece], target: str | None = None) -> Span:
        """A content that starts on a line of its own."""
        span = self._next_span(kind, target)
        if self._last_char:
            span.append(self._pending_space or "\n")
        span += pieces
        self._last_char, self._pending_space = ">", "\n" if kind == ASSISTANT else ""
        return span

    def _alone(self, kind: str, text: str) -> Span:
        """A content that the template frames by itself, even next to another of its kind."""
        span, trim = self._turn(kind, kind), self._layout.trims[kind]
        if text := text.lstrip(trim.left).rstrip(trim.right):
            span.append(text)
        return span

    def _result(self, text: str) -> Span:
        if native := self._layout.native_tools:
            return self._alone(RESULT, spaced_json(text)[1:-1] if native.quotes_results else text)
        opener, closer = self._layout.result_frame
        return self._framed(USER, [*opener, text, *closer])

    def _thought(self, text: str) -> Span:
        if not (text and self._layout.thinks):
            return []
        opener, closer = self._layout.thought_frame
        span = self._framed(ASSISTANT, [*opener, text, *closer], THOUGHT)
        self._pending_space = "\n\n"
        return span
