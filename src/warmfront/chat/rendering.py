"""Write a prompt in a model's layout, one span for each block."""

import re
from collections.abc import Sequence
from functools import partial
from hashlib import sha256
from itertools import chain, takewhile
from typing import Any

from warmfront.chat import content, syntax
from warmfront.chat.framing import (
    ASSISTANT,
    CALL,
    MID_SYSTEM,
    PREFACE,
    RESULT,
    START,
    SYSTEM,
    THOUGHT,
    TOOL,
    USER,
)
from warmfront.chat.layout import REPLY, THINKING_REPLY, ChatLayout, Gaps
from warmfront.chat.syntax import CALL_ID, INDEX, NAME, PLAIN_TOOLS, fill, spaced_json
from warmfront.chat.vocabulary import ImageRun, Piece, Vocabulary
from warmfront.engine.images import Image, ImageReader
from warmfront.errors import InputError
from warmfront.prompt.jsontext import encode
from warmfront.prompt.model import Block, Prompt, PromptError

Span = list[Piece]
MAX_IMAGES = 256

_KINDS = {"user": USER, "assistant": ASSISTANT, "system": MID_SYSTEM}
_THOUGHTS = ("thinking", "redacted_thinking")
_SHORT_ID = re.compile("[a-zA-Z0-9]{9}")


class SpanRendering:
    """A `Rendering`."""

    def __init__(self, spans: list[Span], vocabulary: Vocabulary, images: list[Image]) -> None:
        self.images = images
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
        whole = sum(isinstance(x, int) for x in pieces) + sum(image.tokens for image in self.images)
        return whole + sum(texts) // self._vocabulary.longest_token_chars

    def tokenize(self, first_span: int = 0) -> list[list[int]]:
        before = next((span[-1] for span in reversed(self._spans[:first_span]) if span), None)
        ids = []
        for span in self._spans[first_span:]:
            ids.append(self._vocabulary.encode(span, before))
            before = span[-1] if span else before
        return ids


def render(
    prompt: Prompt, layout: ChatLayout, images: ImageReader | None, *, thinking: bool
) -> SpanRendering:
    tools = content.read_tools(prompt)
    referable = content.read_all_tools(prompt) if prompt.deferred_tools else tools
    blocks = prompt.blocks[len(tools) :]
    system = [_system_text(block) for block in takewhile(_is_system, blocks)]
    writer = _SpanWriter(layout, layout.gaps(tools=bool(tools), system=any(system)), images)
    spans = writer.head(list(tools.values()), system)
    messages = blocks[len(system) :]
    content.check_question(messages, reads_images=images is not None)
    prefill = _prefill_start(messages)
    turns = [
        writer.prefill(block.content["text"])
        if at == prefill
        else writer.block(block, kind, referable)
        for at, (block, kind) in enumerate(zip(messages, _text_kinds(messages), strict=True))
    ]
    if not any(turns):
        raise PromptError("messages: at least one message with content is required")
    return SpanRendering([*spans, *turns, writer.reply(thinking)], layout.vocabulary, writer.images)


def last_kind(prompt: Prompt, layout: ChatLayout) -> str:
    """What the reply follows. After `ASSISTANT` it continues that turn."""
    for block in reversed(prompt.blocks):
        if block.kind in _THOUGHTS:
            if layout.thought and content.read_thought(block):
                return ASSISTANT
        elif block.kind != "text" or block.content["text"]:
            return RESULT if block.kind == "tool_result" else _KINDS.get(block.role, USER)
    return USER


def _prefill_start(blocks: Sequence[Block]) -> int | None:
    """Where the last turn begins, if it is the assistant's and holds nothing but text."""
    turn = list(takewhile(lambda block: block.role == "assistant", reversed(blocks)))
    is_text = turn and all(block.kind == "text" for block in turn)
    return len(blocks) - len(turn) if is_text else None


def _text_kinds(blocks: Sequence[Block]) -> list[str]:
    """The kind of each block, were it text."""
    kinds, before_call = [], False
    for block in reversed(blocks):
        if block.role != "assistant" or block.kind != "text":
            before_call = block.kind == "tool_use"
        kinds.append(PREFACE if before_call else _KINDS[block.role])
    return kinds[::-1]


def _is_system(block: Block) -> bool:
    return block.role == "system"


def _system_text(block: Block) -> str:
    content.check_role(block)
    return content.read_text(block.content, block.path)


class _SpanWriter:
    """Each method returns a block's span. The next turn may still add its closing framing."""

    def __init__(self, layout: ChatLayout, gaps: Gaps, reader: ImageReader | None) -> None:
        self.images: list[Image] = []
        self._reader = reader
        self._layout = layout
        self._gaps = gaps
        self._kind = START
        self._span: Span = []
        self._last_char = ""
        """Of the open turn's content so far. Empty at its start."""
        self._pending_space = ""
        """Whitespace that is written only if more content follows in this turn."""
        self._calls: dict[str, dict[str, str]] = {}
        """By its id, what fills the blanks around a call's result."""
        self._call_index = -1

    def head(self, tools: list[dict[str, Any]], system: list[str]) -> list[Span]:
        native, kind = self._layout.native_tools, self._layout.written_as[SYSTEM]
        if native is None:
            intro = [*self._layout.parse(syntax.PLAIN_TOOLS_INTRO), "\n"]
            spans = [
                self._framed(kind, [*(() if at else intro), PLAIN_TOOLS.spell(tool)])
                for at, tool in enumerate(tools)
            ]
            return spans + [self._text(kind, text) for text in system]
        # The first tool may be complete only after the system text. Then its span holds that too.
        before = [self._text(kind, text) for text in system if tools and native.after_system]
        spans = [self._alone(TOOL, native.definitions.spell(tool)) for tool in tools]
        if not before:
            return spans + [self._text(kind, text) for text in system]
        spans[0][:0] = chain.from_iterable(before)
        return spans + [[] for _ in system]

    def block(self, block: Block, text_kind: str, tools: content.Tools) -> Span:
        kind = self._layout.written_as.get(text_kind, text_kind)
        if block.kind == "text":
            return self._text(kind, block.content["text"])
        content.check_role(block)
        if block.kind == "tool_use":
            return self._call(*content.read_call(block))
        if block.kind == "tool_result":
            parts = (
                content.split_result(block, tools)
                if self._reader
                else [(content.read_result(block, tools), None)]
            )
            pieces = [
                x for text, data in parts for x in (text, *(self._image(data) if data else ()))
            ]
            return self._result(pieces, block.content["tool_use_id"])
        if (
            self._reader
            and block.role == "user"
            and (data := content.image_data(block.content)) is not None
        ):
            span = self._next_span(kind)
            if self._reader.follows_colon and span and isinstance(span[-1], str):
                span[-1] = span[-1].removesuffix(" ")
            span += self._image(data)
            self._last_char, self._pending_space = "\n", ""
            return span
        if block.kind in _THOUGHTS:
            thought = content.read_thought(block)
            return self._text(THOUGHT, thought) if self._layout.thought else []
        return self._text(kind, content.read_text(block.content, block.path))

    def prefill(self, text: str) -> Span:
        """The first text of a reply that the client has begun, perhaps with a whole thought."""
        syntax, thought = self._layout.thought, ""
        if syntax is None or syntax.header_end or not text or self._kind == START:
            return self._text(ASSISTANT, text)
        if text.lstrip().startswith(syntax.opener) and syntax.closer in text:
            thought, _, text = text.lstrip().removeprefix(syntax.opener).partition(syntax.closer)
            thought, text = thought.strip("\n"), text.lstrip("\n")
        if thought.strip():
            start = self._text(THOUGHT, thought)
            opening = self._turn(ASSISTANT, ASSISTANT)
            start += opening
        else:
            # It starts as a reply does when thinking is off, perhaps with an empty thought.
            start = self._turn(ASSISTANT, self._prefill_target())
        start += self._text(ASSISTANT, text)
        self._span = start
        return start

    def _prefill_target(self) -> str:
        history, reply = (self._gaps[self._kind, target].opening for target in (ASSISTANT, REPLY))
        return REPLY if len(reply) > len(history) else ASSISTANT

    def reply(self, thinking: bool) -> Span:
        if self._kind == ASSISTANT:
            return []
        if self._kind == CALL:
            return list(self._layout.parse(self._layout.calls.closer))
        return self._turn(ASSISTANT, THINKING_REPLY if thinking else REPLY)

    def _image(self, data: str) -> Span:
        assert self._reader is not None
        if len(self.images) == MAX_IMAGES:
            raise PromptError(f"messages: a request may hold at most {MAX_IMAGES} images")
        try:
            image = self._reader.read(data)
        except InputError as error:
            raise PromptError(f"Image {len(self.images) + 1} cannot be read: {error}.") from None
        self.images.append(image)
        first, *gaps = map(
            self._layout.vocabulary.parse, image.framing.split(self._reader.placeholder)
        )
        for at, gap in enumerate(gaps):
            first += [
                ImageRun(image.digest, at * image.run_tokens, (at + 1) * image.run_tokens),
                *gap,
            ]
        return first

    def _turn(self, kind: str, target: str) -> Span:
        gap = self._gaps[self._kind, target]
        self._span += gap.closing
        self._span = list(gap.opening)
        self._kind, self._last_char, self._pending_space = kind, "", ""
        return self._span

    def _next_span(self, kind: str) -> Span:
        if kind != self._kind:
            return self._turn(kind, kind)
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
        elif kind not in (ASSISTANT, PREFACE):
            # Only an assistant's blocks run on in mid-sentence: around citations, after a prefill.
            text = f"\n\n{text}"
        kept = text.rstrip(trim.right)
        self._pending_space = text[len(kept) :]
        if kept:
            span.append(kept)
            self._last_char = kept[-1]
        return span

    def _framed(self, kind: str, pieces: Sequence[Piece]) -> Span:
        """A content that starts on a line of its own."""
        span = self._next_span(kind)
        if self._last_char:
            span.append(self._pending_space or "\n")
        span += pieces
        self._last_char, self._pending_space = ">", ""
        return span

    def _alone(self, kind: str, pieces: Sequence[Piece]) -> Span:
        """A content that the template frames by itself, even next to another of its kind."""
        span = self._turn(kind, kind)
        span += filter(lambda piece: piece != "", pieces)
        return span

    def _call(self, call_id: str, name: str, arguments: dict[str, Any]) -> Span:
        layout = self._layout
        counts_on = self._kind == CALL or layout.calls.counts_across_turns
        self._call_index = self._call_index + 1 if counts_on else 0
        blanks = self._calls[call_id] = self._blanks(call_id, name)
        if (
            INDEX in layout.calls.after_name
            and not layout.calls.fields
            and call_id.startswith(syntax.OWN_ID_PREFIX)
        ):
            # The model numbered this call, and looks for its result under that id, not ours.
            blanks[CALL_ID] = f"{layout.calls.head.rpartition('>')[2]}{name}:{self._call_index}"
        return self._alone(CALL, layout.calls.spell(arguments, blanks, layout.parse))

    def _blanks(self, call_id: str, name: str) -> dict[str, str]:
        native = self._layout.native_tools
        if native and native.short_ids and not _SHORT_ID.fullmatch(call_id):
            call_id = sha256(encode(call_id)).hexdigest()[:9]
        return {
            NAME: name,
            CALL_ID: call_id,
            INDEX: str(max(self._call_index, 0) + self._layout.calls.first_index),
        }

    def _result(self, pieces: Span, call_id: str) -> Span:
        parse, native = self._layout.parse, self._layout.native_tools
        if native is None:
            opener, closer = parse(syntax.PLAIN_RESULT_OPEN), parse(syntax.PLAIN_RESULT_CLOSE)
            return self._framed(USER, [*opener, *pieces, *closer])
        span, trim = self._turn(RESULT, RESULT), self._layout.trims[RESULT]
        span[:] = fill(span, self._calls.get(call_id) or self._blanks(call_id, "unknown"))
        if native.quotes_results:
            quoted = partial(spaced_json, ascii_only=native.ascii_results)
            pieces = [quoted(x)[1:-1] if isinstance(x, str) else x for x in pieces]
        # It starts and ends with text, even if that is empty.
        pieces[0] = str(pieces[0]).lstrip(trim.left)
        pieces[-1] = str(pieces[-1]).rstrip(trim.right)
        span += filter(lambda piece: piece != "", pieces)
        return span
