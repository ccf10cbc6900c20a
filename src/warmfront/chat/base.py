"""What the scheduler and the HTTP dialects need from a model's chat format."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from typing import Any, Literal, Protocol

from numpy.typing import ArrayLike

from warmfront.apis.answer import Event
from warmfront.chat.vocabulary import Vocabulary
from warmfront.engine.choice import Choice
from warmfront.engine.images import Image
from warmfront.errors import InputError
from warmfront.prompt.model import Prompt


class UnsupportedError(InputError):
    """The request asks for something that this model cannot do. The message names it."""


@dataclass(frozen=True, kw_only=True)
class ReplyOptions:
    """How to answer, in the Messages API's terms. All are validated already."""

    # Where one of these five is None, the model's own default holds.
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = None
    stop_sequences: tuple[str, ...] = ()
    tool_choice: Literal["auto", "any", "tool", "none"] = "auto"
    tool_name: str | None = None
    allowed_tools: frozenset[str] | None = None
    """The tools that may be called, where that is not all that the prompt shows."""
    parallel_calls: bool = True
    thinking: bool = False
    thinking_budget_tokens: int | None = None
    output_schema: dict[str, Any] | None = None
    """A JSON schema that the reply's text must match."""
    grammar: str | None = None
    """Or a grammar that it must follow, in llama.cpp's notation."""
    template_variables: tuple[tuple[str, str | int], ...] = ()
    """Flags, numbers and single words. Those that the template does not name have no effect."""
    logit_bias: tuple[tuple[int, float], ...] = ()
    min_tokens: float = 0
    """Before so many tokens, none that ends the reply is chosen."""
    top_logprobs: int | None = None
    """Unless None, each token is reported with its log-probability and so many of the likeliest."""
    is_raw: bool = False
    """Whether the client wrote the prompt's framing itself, so that tags in the reply are text."""


class Reply(Protocol):
    """Says how each token is to be chosen, and turns the tokens into content blocks."""

    def choice(self) -> Choice:
        """How to choose the next token. Call it once before each `take`."""

    def take(self, token_id: int, *, last: bool) -> tuple[int, list[Event]]:
        """Accept the chosen token or put another in its place, and say what it adds to the reply.

        The reply is over when the events end in `Stop`, every block closed before it. They always
        do when `last` says that no token may follow.
        """

    def forced(self) -> list[int]:
        """The next tokens, as far as they do not depend on the logits. `take` still gets each."""


class Rendering(Protocol):
    """A prompt as the model's template writes it, cut into spans, not yet tokenised.

    Span `i` ends where the text of blocks 0 to `i` is complete. It may be empty, where a template
    writes blocks in another order. One more span follows the last block: the framing that starts
    the reply. Appending blocks to a prompt changes no earlier span but that one.
    """

    @property
    def digests(self) -> Sequence[bytes]:
        """For each block, a digest of the spans up to its own: equal digests, equal tokens."""

    @property
    def images(self) -> list[Image]:
        """In the order of their tokens."""

    @property
    def min_tokens(self) -> int:
        """A quick lower bound on the count of tokens, to refuse a huge prompt untokenised."""

    def tokenize(self, first_span: int = 0) -> list[list[int]]:
        """The token ids of each span from `first_span` on, the reply's framing included."""


class ChatFormat(Protocol):
    """One model's template, tokenizer and reply syntax. Safe to call from several threads."""

    vocabulary: Vocabulary
    reads_images: bool

    @property
    def prints_date(self) -> bool:
        """Whether some prompts depend on the day."""

    def render(
        self, prompt: Prompt, options: ReplyOptions, *, day: date | None = None
    ) -> Rendering:
        """Lay out a prompt of the Messages dialect, or raise `UnsupportedError`.

        `day` is the template's "today", and by default the real one.
        """

    def reply(self, prompt: Prompt, options: ReplyOptions, ids: ArrayLike = ()) -> Reply:
        """Prepare to answer, or raise `UnsupportedError`.

        `ids` are the prompt's tokens, which a repetition penalty covers as well as the reply's.
        """
