"""A checked request, whatever its wire format."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from numpy.typing import ArrayLike

from warmfront.apis.api import Api
from warmfront.cache.rules import Rules
from warmfront.chat.base import ChatFormat, Reply, ReplyOptions
from warmfront.prompt.model import Prompt

MAX_MESSAGES = 100_000
MAX_MODEL_CHARS = 256
MAX_STOP_SEQUENCES = 256
MAX_CHOICES = 128
MAX_TOP_LOGPROBS = 20


@dataclass(kw_only=True)
class CheckedRequest:
    """A valid request, in the terms of the Messages API whatever its dialect."""

    body: dict[str, Any]
    prompt: Prompt
    options: ReplyOptions
    max_tokens: int | None
    """None allows all the context that is left."""
    stream: bool
    choices: int = 1
    """How many replies each prompt gets."""
    raw_prompts: Sequence[str | list[int]] = ()
    """Texts or token ids to go on from as they are. `prompt` is then only a stand-in."""
    adds_bos: bool = True
    echoes: bool = False
    """Whether each reply starts with its raw prompt."""
    automatic_key: str | None = None
    """Set for automatic caching, which needs no markers. Different keys share no entries."""
    long_retention: bool = False
    reports_usage: bool = True
    wants_diagnostics: bool = False
    previous_id: str | None = None
    echo: dict[str, Any] = field(default_factory=dict)
    call_fields: dict[str, dict[str, Any]] = field(default_factory=dict)
    """These two are for the `Answer`."""


def replies_to(
    chat: ChatFormat, prompt: Prompt, options: ReplyOptions, ids: ArrayLike, count: int
) -> list[Reply]:
    """Each has a seed of its own, and the first has the request's."""
    seeds = [None if options.seed is None else options.seed + at * 2**64 for at in range(count)]
    return [chat.reply(prompt, replace(options, seed=seed), ids) for seed in seeds]


class Endpoint(NamedTuple):
    api: Api
    id_prefix: str
    count_path: str | None
    """Under its own path, the route that only counts tokens."""
    read: Callable[[dict[str, Any], Rules, bool], CheckedRequest]
    """Its last argument says whether the model reads images."""
