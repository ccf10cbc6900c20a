"""A template's framing, completed for every order of content and cut where tokens cannot merge."""

import re
from functools import cache
from itertools import product
from typing import NamedTuple

from warmfront.chat import syntax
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
    Framing,
    Trim,
    probe_template,
)
from warmfront.chat.template import Template
from warmfront.chat.vocabulary import Piece, Vocabulary

# What else can follow a content: the reply.
REPLY, THINKING_REPLY = "reply", "thinking reply"
ASSISTANTS = (ASSISTANT, PREFACE, CALL, THOUGHT)

_TEXT_ENDS = ("word", "end.", "1", "line\n", "space ")
_TEXT_STARTS = ("Word", "(", "1", " space", "\nline")


class Gap(NamedTuple):
    """The framing between two contents. A span ends between its two halves."""

    closing: list[Piece]
    opening: list[Piece]


Gaps = dict[tuple[str, str], Gap]


class ChatLayout:
    """All that is needed to write a prompt as one model's template would."""

    def __init__(self, template: Template, vocabulary: Vocabulary) -> None:
        found = probe_template(template, vocabulary)
        self.vocabulary = vocabulary
        self.native_tools = found.tools
        self.trims = found.trims | {TOOL: Trim(), THOUGHT: Trim()}
        placed = {kind for _, kind in found.framing}
        self.written_as = {
            kind: kind if kind in placed else USER
            for kind in (SYSTEM, USER, ASSISTANT, RESULT, MID_SYSTEM)
        }
        """The kind that each is written as: the user's, where the template has no place for it."""
        self.calls, self.thought = found.calls, found.thought
        self.parse = cache(vocabulary.parse)
        """For framing only, of which there is little."""

        history = found.framing[USER, ASSISTANT]
        plain = found.replies.get((USER, False), history)
        self.thought_end = ""
        """What closes a thought that the model has not closed."""
        if self.thought:
            end = re.search(
                rf"\s*{re.escape(self.thought.closer)}\s*", found.framing[THOUGHT, ASSISTANT]
            )
            self.thought_end = end[0] if end else self.thought.closer
        has_headers = self.thought is not None and self.thought.header_end
        closed = plain + self.thought_end * self._ends_in_thought(plain)
        gaps = history, found.framing[USER, CALL].removesuffix(self.calls.opener)
        answer, call = (gap.removeprefix(closed) if gap.startswith(closed) else "" for gap in gaps)
        if self.thought and not has_headers and (not answer or self.thought.closer in answer):
            after_thought = found.framing[THOUGHT, ASSISTANT].rpartition(self.thought.closer)[2]
            answer = after_thought.lstrip()
        self.answer_lead = answer if answer.strip() else ""
        self.call_lead = call if has_headers or call.isspace() or call == self.answer_lead else ""
        """What the model itself must write before an answer or a call, such as its channel."""
        ending = vocabulary.parse(found.framing[ASSISTANT, USER])
        stop = next((at for at, x in enumerate(ending) if x in vocabulary.stop_ids), 0)
        spelt = (
            x if isinstance(x, str) else vocabulary.decode([x])
            for x in ending[:stop]
            if not isinstance(x, tuple)
        )
        tail = "".join(spelt)
        if vocabulary.stop_ids.isdisjoint(ending):
            # No token ends a turn in history, so the model stops after the space that does.
            tail = found.framing[ASSISTANT, USER].removesuffix(
                found.framing[ASSISTANT, USER].lstrip()
            )
        self.answer_frame = ("", "") if has_headers else (answer.removeprefix(" "), tail)
        """What the model writes around an answer, up to the token that stops it."""
        self.reply_starts_with_space = vocabulary.prepends_space or history == f"{plain} "
        """Whether a reply's first space is framing, which history will write again."""

        self._replies = found.replies
        self._cuts: dict[tuple[str, str, bool], int] = {}
        self._gaps = self._complete(found.framing)
        heads = found.tools.heads if found.tools else {}
        messages = {
            pair: gap for pair, gap in found.framing.items() if pair[0] not in (START, SYSTEM)
        }
        self._tool_gaps = {key: self._complete(messages | head) for key, head in heads.items()}

    def gaps(self, *, tools: bool, system: bool) -> Gaps:
        return self._tool_gaps[system] if tools and self.native_tools else self._gaps

    def opens_thought(self, after: str) -> bool:
        """Whether a thinking reply that follows this kind of content starts inside its thought."""
        return self._ends_in_thought(self._replies.get((self.written_as[after], True), ""))

    def _ends_in_thought(self, framing: str) -> bool:
        return self.thought is not None and framing.rstrip().endswith(self.thought.opener)

    def _complete(self, known: Framing) -> Gaps:
        framing = dict(known)
        turns = sorted({self.written_as[kind] for kind in (USER, ASSISTANT, RESULT, MID_SYSTEM)})
        # An order that the template refuses gets an empty turn in between.
        rights = [*turns, PREFACE, CALL, *([THOUGHT] if self.thought else [])]
        for bridge, left, right in product(
            (USER, ASSISTANT, USER), (START, TOOL, SYSTEM, *rights), rights
        ):
            if left != right and (left, bridge) in framing and (bridge, right) in framing:
                framing.setdefault((left, right), framing[left, bridge] + framing[bridge, right])
        gaps = {}
        for (left, right), text in framing.items():
            ahead = self.calls.head if right == CALL and left in ASSISTANTS else ""
            cut = self._cut(left, text + ahead, before_tool=right == TOOL)
            if not self.native_tools and {left, right} <= {ASSISTANT, PREFACE, CALL}:
                cut = 0  # No template has tokens here to agree with.
            cut = min(cut, len(syntax.BLANKS.split(text)[0]))
            gaps[left, right] = self._split(text, cut)
            if right == ASSISTANT:
                for target, start in self._assistant_starts(left, text).items():
                    # A last turn that is framed differently would change when the next one came.
                    gaps[left, target] = self._split(
                        start if start[:cut] == text[:cut] else text, cut
                    )
        return gaps

    def _assistant_starts(self, left: str, history: str) -> dict[str, str]:
        plain, thinking = (self._replies.get((left, each), history) for each in (False, True))
        if self._ends_in_thought(plain):
            plain += self.thought_end
        return {REPLY: plain, THINKING_REPLY: thinking}

    def _split(self, text: str, cut: int) -> Gap:
        return Gap(self.vocabulary.parse(text[:cut]), self.vocabulary.parse(text[cut:]))

    def _cut(self, left: str, text: str, *, before_tool: bool) -> int:
        """Where in the framing after a content its span ends."""
        pieces = self.vocabulary.parse(text)
        if left == START or not pieces:
            return 0
        lead = pieces[0] if isinstance(pieces[0], str) else ""
        control = next((piece for piece in pieces if isinstance(piece, int)), None)
        # A tool's span must end in the same place whether or not another tool follows.
        if control is not None and (left != TOOL or not lead):
            if control in self.vocabulary.eats_space_before:
                return len(lead) + len(self.vocabulary.token_bytes(control).decode())
            return len(lead)
        key = (left, lead, before_tool)
        if key not in self._cuts:
            self._cuts[key] = self._safest_cut(lead, left == TOOL, before_tool)
        return self._cuts[key]

    def _safest_cut(self, text: str, after_tool: bool, before_tool: bool) -> int:
        """In framing with no control token: the first place that changes the fewest tokens."""
        encode = self.vocabulary.encode
        ends = ('"}}', "]\n}") if after_tool else _TEXT_ENDS
        starts = ('{"',) if before_tool else _TEXT_STARTS
        text = text[:32]
        wholes = {pair: encode([text.join(pair)]) for pair in product(ends, starts)}

        def changes(cut: int) -> int:
            return sum(
                encode([end + text[:cut]]) + encode([text[cut:] + start]) != whole
                for (end, start), whole in wholes.items()
            )

        return min(range(len(text) + 1), key=changes)
