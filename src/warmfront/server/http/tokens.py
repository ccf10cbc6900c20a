"""`/tokenize` and `/detokenize`, in the words of both llama-server and vLLM."""

from pydantic import AliasChoices, BaseModel, Field

from warmfront.apis.api import Provider
from warmfront.apis.errors import ApiError
from warmfront.chat.vocabulary import Vocabulary
from warmfront.prompt.jsontext import Fields
from warmfront.server.http import openai_requests
from warmfront.server.http.validation import validated
from warmfront.server.service import Backend


class _Tokenize(BaseModel):
    text: str = Field(validation_alias=AliasChoices("content", "prompt"))
    add_special: bool | None = Field(
        None, validation_alias=AliasChoices("add_special", "add_special_tokens")
    )
    parse_special: bool = True
    with_pieces: bool = False


class _Detokenize(BaseModel):
    tokens: list[int]


def tokenize(service: Backend, body: Fields) -> Fields:
    planner, vocabulary = service.planner, service.planner.chat.vocabulary
    if "messages" in body:
        # An image's tokens have no ids that a client could use, so it is refused or left out.
        ids = planner.prompt_ids(openai_requests.read(body, service.rules[Provider.OPENAI], False))
    else:
        request = validated(_Tokenize, body)
        # vLLM, which calls the text a prompt, adds BOS by default. llama-server does not.
        add_bos = "prompt" in body if request.add_special is None else request.add_special
        ids = planner.raw_ids(request.text, add_bos=add_bos)
        if not request.parse_special:
            ids = vocabulary.bos_ids * add_bos + vocabulary.encode([request.text], None)
    tokens = [_piece(vocabulary, each) for each in ids] if body.get("with_pieces") else ids
    return {"tokens": tokens, "count": len(ids), "max_model_len": service.context_tokens}


def detokenize(service: Backend, body: Fields) -> Fields:
    ids, vocabulary = validated(_Detokenize, body).tokens, service.planner.chat.vocabulary
    if len(ids) > 4 * service.context_tokens:
        raise ApiError(400, f"tokens: give at most {4 * service.context_tokens}")
    if not all(0 <= each < vocabulary.size for each in ids):
        raise ApiError(400, f"tokens: this model's ids are from 0 to {vocabulary.size - 1}")
    return dict.fromkeys(("content", "prompt"), vocabulary.decode(ids))


def _piece(vocabulary: Vocabulary, token: int) -> Fields:
    raw = vocabulary.token_bytes(token)
    try:
        return {"id": token, "piece": raw.decode()}
    except UnicodeDecodeError:
        return {"id": token, "piece": [*raw]}
