"""The fields that say how to answer, which every route takes beside its own."""

import math
import re
from contextlib import suppress
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field

from warmfront.apis.errors import ApiError
from warmfront.chat.base import ReplyOptions
from warmfront.server.planning.request import MAX_MODEL_CHARS

_WORD = re.compile(r"\w{0,32}", re.ASCII)
_SET_BY_THE_SERVER = ("messages", "tools", "add_generation_prompt", "strftime_now")
# Fields of OpenAI, llama.cpp and vLLM that would change the answer, and their neutral values.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("n", "best_of", "typical_p", "typ_p", "tfs_z", "length_penalty"), (1,)),
    **dict.fromkeys(
        (
            *("n_probs", "prompt_logprobs", "logprobs", "top_logprobs", "suffix", "audio"),
            *("functions", "web_search_options", "background", "conversation", "prompt", "echo"),
            *("mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range", "top_a"),
            *("samplers", "use_beam_search", "stop_token_ids", "lora"),
            *("guided_json", "guided_regex", "guided_choice", "guided_grammar", "bad_words"),
            *("structured_outputs", "allowed_token_ids", "grammar_lazy", "chat_template"),
            *("truncate_prompt_tokens", "documents", "include_stop_str_in_output"),
        ),
        (0, "", [], {}),
    ),
    "top_n_sigma": (-1, 0),
    "repeat_last_n": (-1,),
    "modalities": (["text"],),
}


_TokenId = Annotated[int, Field(ge=0)]
_Bias = Annotated[float, Field(ge=-100, le=100)]


def _keyed_by_id(bias: object) -> object:
    """OpenAI has an object with ids for keys, and llama.cpp also takes a list of pairs."""
    with suppress(TypeError, ValueError):
        pairs: Any = bias.items() if isinstance(bias, dict) else bias
        return {int(token): -100 if value is False else value for token, value in pairs}
    return bias


class CommonFields(BaseModel):
    model: str = Field("", max_length=MAX_MODEL_CHARS)
    stream: bool = False
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = Field(
        None, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    seed: int | None = None
    logit_bias: Annotated[dict[_TokenId, _Bias], BeforeValidator(_keyed_by_id)] = {}
    ignore_eos: bool = False
    min_tokens: int = Field(0, ge=0)
    json_schema: dict[str, Any] | None = None
    grammar: str = Field("", max_length=2**20)
    chat_template_kwargs: dict[str, Any] = Field({}, max_length=16)


def refuse_unsupported(body: dict[str, Any], *supported: str) -> None:
    """`supported` are those that this route does take."""
    for name in sorted((body.keys() & _UNSUPPORTED.keys()) - {*supported}):
        if body[name] is not None and body[name] not in _UNSUPPORTED[name]:
            raise ApiError(400, f"{name}: this route does not support {name}")


def reply_options(
    request: CommonFields,
    *,
    thinking: bool,
    effort: str | None,
    output_schema: dict[str, Any] | None,
    **own: Any,
) -> ReplyOptions:
    """`own` are further fields of `ReplyOptions`, which each route spells in its own way."""
    schemas = [each for each in (output_schema, request.json_schema) if each is not None]
    if len(schemas) + bool(request.grammar) > 1:
        raise ApiError(400, "Give only one of json_schema, grammar and an output format.")
    if (request.ignore_eos or request.min_tokens) and (schemas or request.grammar):
        raise ApiError(400, "ignore_eos and min_tokens cannot hold a reply that a grammar ends.")
    variables = dict(request.chat_template_kwargs)
    if effort not in (None, "none"):
        variables.setdefault("reasoning_effort", "low" if effort == "minimal" else effort)
    for name, value in variables.items():
        # Anything longer could spell a control token, since it becomes part of the framing.
        is_plain = isinstance(value, int) or (isinstance(value, str) and _WORD.fullmatch(value))
        if name in _SET_BY_THE_SERVER or not is_plain:
            message = "only true, false, a whole number or one word can be passed to a template"
            raise ApiError(400, f"chat_template_kwargs.{name[:64]}: {message}")
    # DeepSeek's and Kimi's templates call the switch `thinking`.
    switch = variables.pop("enable_thinking", variables.pop("thinking", thinking))
    if not isinstance(switch, bool):
        raise ApiError(400, "chat_template_kwargs.enable_thinking: Input should be a valid boolean")
    return ReplyOptions(
        temperature=request.temperature,
        top_p=request.top_p,
        top_k=request.top_k,
        min_p=request.min_p,
        repetition_penalty=request.repetition_penalty,
        presence_penalty=request.presence_penalty,
        frequency_penalty=request.frequency_penalty,
        seed=None if request.seed is None else request.seed % 2**64,
        thinking=switch,
        output_schema=schemas[0] if schemas else None,
        grammar=request.grammar or None,
        template_variables=tuple(variables.items()),
        logit_bias=tuple(request.logit_bias.items()),
        min_tokens=math.inf if request.ignore_eos else request.min_tokens,
        **own,
    )
