"""Paths without the keys that users choose, as in a schema, a tool's input or its headers.

The keys that may be shown are listed. Any other ends the path, wherever it stands.
"""

import re

from warmfront.diagnosis.results import Stretch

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
    cache_salt context_management tool_addition
    verbosity web_fetch_tool_result web_search_tool_result
    """,
)
_KNOWN = frozenset(word.replace("_", "") for word in _API_WORDS)
# Below these the keys are the user's own, even those that look like an index or a word above.
_FREE_FORM = frozenset(
    ("input", "args", "arguments", "response", "properties", "default", "enum", "input_examples")
)
_BETAS = "headers.anthropic-beta"
_INDEX = re.compile(r"[0-9]{1,6}")
_EXTRA_KEY = ": Extra inputs are not permitted"


def public_path(path: str) -> str:
    """The path as far as the API's own names spell it, then `*`."""
    if path == _BETAS:
        return path
    kept: list[str] = []
    for part in path.split(".", 16):
        free_form = len(kept) > 1 and (
            kept[-1] in _FREE_FORM or (kept[-1] == "json" and "toolResult" in kept)
        )
        if free_form or not (_INDEX.fullmatch(part) or part == "*" or is_api_word(part)):
            return ".".join([*kept, "*"])
        kept.append(part)
    return ".".join(kept)


def is_api_word(word: str) -> bool:
    return word.isascii() and len(word) < 40 and word.replace("_", "").lower() in _KNOWN


def public_rejection(rejection: str) -> str:
    """One kind of rejection names a key that the client made up."""
    path, found, _ = rejection.partition(_EXTRA_KEY)
    return public_path(path) + found if found else rejection


def public_stretch(stretch: Stretch) -> Stretch:
    return stretch._replace(
        path=public_path(stretch.path),
        role=stretch.role if is_api_word(stretch.role) else "other",
        kind=stretch.kind if is_api_word(stretch.kind) else "other",
    )
