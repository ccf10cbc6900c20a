"""Reads a request of OpenAI's Completions API, whose prompts the client has framed itself."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from warmfront.apis.anthropic.request import parse_messages
from warmfront.apis.errors import ApiError
from warmfront.cache.rules import Rules
from warmfront.prompt.jsontext import Fields
from warmfront.server.http.openai_requests import ChoiceFields
from warmfront.server.http.options import refuse_unsupported, reply_options
from warmfront.server.http.validation import validated
from warmfront.server.planning.request import MAX_CHOICES, MAX_TOP_LOGPROBS, CheckedRequest

# A reply to this goes on with the assistant's text: it has no tools, and opens no thought.
_STAND_IN = {"messages": [{"role": role, "content": "."} for role in ("user", "assistant")]}


def _as_list(prompt: object) -> object:
    is_several = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
    return prompt if is_several else [prompt]


class _CompletionsRequest(ChoiceFields):
    prompt: Annotated[list[str | list[int]], BeforeValidator(_as_list)] = Field(
        max_length=MAX_CHOICES
    )
    max_tokens: int = Field(16, ge=0)
    echo: bool = False
    logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] | None = None
    add_special_tokens: bool = True


def read(body: Fields, rules: Rules, reads_images: bool) -> CheckedRequest:
    request = validated(_CompletionsRequest, body)
    refuse_unsupported(body, "prompt", "n", "logprobs", "echo")
    if len(request.prompt) * request.n > MAX_CHOICES:
        raise ApiError(400, f"n: a request may ask for at most {MAX_CHOICES} choices in all")
    if not request.max_tokens and not request.echo:
        raise ApiError(400, "max_tokens: 0 needs echo")
    return CheckedRequest(
        body=_STAND_IN,
        prompt=parse_messages(_STAND_IN),
        options=reply_options(
            request,
            thinking=False,
            effort=None,
            output_schema=None,
            stop_sequences=tuple(request.stop),
            top_logprobs=request.logprobs,
            is_raw=True,
        ),
        max_tokens=request.max_tokens,
        stream=request.stream,
        choices=request.n,
        raw_prompts=request.prompt,
        adds_bos=request.add_special_tokens,
        echoes=request.echo,
        automatic_key=request.prompt_cache_key,
        long_retention=request.prompt_cache_retention == "24h",
        reports_usage=bool(request.stream_options.include_usage),
    )
