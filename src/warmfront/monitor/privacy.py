"""Takes users' text out of a diagnosis before it is stored, logged or sent.

Excerpts are the plain case. A client also chooses the keys within tool schemas and tool inputs,
which paths spell out, its conversation ids, its block types and the model's name.
"""

import re
from collections.abc import Callable
from dataclasses import replace

from warmfront.diagnosis.results import Diagnosis, Miss, Stretch

UNKNOWN_MODEL = "unknown"

# The names that the providers' formats define, in snake case.
_API_WORDS = re.findall(
    r"\w+",
    """
    additional_model_request_fields additional_properties all_of anthropic_beta any_of args
    arguments assistant betas budget_tokens bytes cache_control cache_point cached_content call_id
    citations content contents context data default description developer document effort
    encrypted_content enum ephemeral file file_data file_id format function function_call
    function_call_output function_declarations function_response generation_config guard_content id
    image image_url images inference_config inference_geo inline_data input input_examples
    input_image input_schema input_text instructions is_error items json media_type message
    messages mime_type model name one_of output output_config output_text parallel_tool_calls
    parameters parts prompt_cache_key prompt_cache_retention properties reasoning reasoning_content
    reasoning_effort redacted_thinking required response response_format role schema search_result
    server_tool_use service_tier signature source speed status strict summary system
    system_instruction text thinking thought_signature title tool tool_call_id tool_calls
    tool_choice tool_config tool_result tool_spec tool_use tool_use_id tools type url user
    verbosity web_fetch_tool_result web_search_tool_result
    """,
)
_KNOWN = frozenset(word.replace("_", "") for word in _API_WORDS)
# Below these the keys are the user's own, even those that look like an index or a word above.
_FREE_FORM = frozenset({"input", "args", "arguments", "response", "properties", "default"})
_INDEX = re.compile(r"[0-9]{1,6}")
_MODEL = re.compile(r"[\w.:/@%+\[\]-]{1,200}", re.ASCII)
_STOP_REASON = re.compile(r"[A-Za-z_]{1,40}")
_EXTRA_KEY = ": Extra inputs are not permitted"
_MAX_MODELS = 1000
_MAX_NAME_LENGTH = 200
_MAX_TEXT_LENGTH = 1000


def scrub(
    diagnosis: Diagnosis, digest: Callable[[str], str], billed_models: set[str], *, excerpts: bool
) -> Diagnosis:
    """A copy that is safe to keep. With `excerpts`, its miss keeps its text and its whole path.

    `billed_models` gathers the names that a provider has vouched for.
    """
    stop_reason = diagnosis.stop_reason
    return replace(
        diagnosis,
        model=_public_model(diagnosis, billed_models),
        workspace=plain(diagnosis.workspace, _MAX_NAME_LENGTH),
        conversation=digest(f"conversation {diagnosis.workspace} {diagnosis.conversation}"),
        stop_reason=stop_reason if stop_reason and _STOP_REASON.fullmatch(stop_reason) else None,
        rejection=diagnosis.rejection and _public_rejection(diagnosis.rejection),
        miss=diagnosis.miss and _scrub_miss(diagnosis.miss, excerpts),
    )


def public_path(path: str) -> str:
    """The path as far as the API's own names spell it, then `*`."""
    kept: list[str] = []
    for part in path.split(".", 16):
        free_form = len(kept) > 1 and (
            kept[-1] in _FREE_FORM or (kept[-1] == "json" and "toolResult" in kept)
        )
        if free_form or not (_INDEX.fullmatch(part) or part == "*" or _is_known(part)):
            return ".".join([*kept, "*"])
        kept.append(part)
    return ".".join(kept)


def plain(text: str, limit: int = _MAX_TEXT_LENGTH) -> str:
    """One line with nothing in it that a terminal would act on."""
    text = text[:limit]
    return text if text.isprintable() else "".join(c if c.isprintable() else "?" for c in text)


def _public_model(diagnosis: Diagnosis, billed_models: set[str]) -> str:
    """A name that no provider accepted is only something that a client typed."""
    name = plain(diagnosis.model, _MAX_NAME_LENGTH)
    if diagnosis.billed is not None:
        if len(billed_models) < _MAX_MODELS:
            billed_models.add(name)
        return name
    # Prices match a part of a name, so they cannot vouch for one that got an error.
    priced = diagnosis.cost is not None and (diagnosis.status or 0) < 300
    return name if name in billed_models or (priced and _MODEL.fullmatch(name)) else UNKNOWN_MODEL


def _is_known(word: str) -> bool:
    return word.isascii() and len(word) < 40 and word.replace("_", "").lower() in _KNOWN


def _public_rejection(rejection: str) -> str:
    """One kind of rejection names a key that the client made up."""
    path, found, _ = rejection.partition(_EXTRA_KEY)
    return public_path(path) + found if found else plain(rejection)


def _scrub_miss(miss: Miss, excerpts: bool) -> Miss:
    return replace(
        miss,
        fix=plain(miss.fix),
        path=miss.path and (plain(miss.path) if excerpts else public_path(miss.path)),
        before=miss.before if excerpts else None,
        after=miss.after if excerpts else None,
        outline=tuple(map(_scrub_stretch, miss.outline)),
    )


def _scrub_stretch(stretch: Stretch) -> Stretch:
    return stretch._replace(
        path=public_path(stretch.path),
        role=stretch.role if _is_known(stretch.role) else "other",
        kind=stretch.kind if _is_known(stretch.kind) else "other",
    )
