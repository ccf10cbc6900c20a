"""The server and the requests behind the stored disk tier. All but the engine is real."""

from contextlib import contextmanager

import numpy as np
import pytest

from support.server_harness import server
from support.tiny_models import VOCABULARY_SIZE, tiny_tokenizer, write_tiny_model
from tests.server.fakes import SAME_CUTS, FakeEngine, next_token
from warmfront.engine.sampling import ArrayRows

WRITTEN_S = 1_800_000_000.0

_LETTERS = [tiny_tokenizer()["model"]["vocab"][letter] for letter in "abcdefghijklmnopqrstuvwxyz"]
_NOTES = " ".join(f"Pump {number} runs at {number * 7} Hz, ±1°." for number in range(24))
_SCHEMA = {"type": "object", "properties": {"pump": {"type": "integer", "maximum": 23}}}
_CALL = {"type": "tool_use", "id": "toolu_1", "name": "gauge", "input": {"pump": 3}}
_RESULT = {"type": "tool_result", "tool_use_id": "toolu_1", "content": "2.5 bar"}
_SHORT, _LONG = {"type": "ephemeral"}, {"type": "ephemeral", "ttl": "1h"}
_SYSTEM = [{"type": "text", "text": _NOTES, "cache_control": _LONG}]
_QUESTION = {"role": "user", "content": "Is pump 3 well?"}


def _chat(system, **fields):
    messages = [{"role": "system", "content": system}, _QUESTION]
    return "/v1/chat/completions", {"messages": messages, **fields}


REQUESTS = {
    "marked": ("/v1/messages", {"system": _SYSTEM, "messages": [_QUESTION]}),
    "marked, with tools": (
        "/v1/messages",
        {
            "tools": [{"name": "gauge", "description": "Read a gauge.", "input_schema": _SCHEMA}],
            "system": _SYSTEM,
            "messages": [
                _QUESTION,
                {"role": "assistant", "content": [_CALL]},
                {"role": "user", "content": [_RESULT | {"cache_control": _SHORT}]},
            ],
        },
    ),
    "automatic": _chat(_NOTES),
    "automatic, with a cache key": _chat(_NOTES, prompt_cache_key="pumps"),
}
BY_ALIAS = _chat(_NOTES[:300])
"""It shares only the first steps of the automatic entry."""


class SpellingEngine(FakeEngine):
    """Answers in letters, each of which depends on every token in the state's pages."""

    rows = ArrayRows

    def logits(self, ids):
        number = next_token(ids)
        logits = np.zeros(VOCABULARY_SIZE, np.float32)
        logits[_LETTERS[number % len(_LETTERS)]] = 1
        return logits


@contextmanager
def serving(folder, now_s):
    """A server on the state folder `folder / "state"`, with its clock stopped."""
    engine = SpellingEngine(600, repeatability=SAME_CUTS)
    sizes = {"cache_memory_bytes": 30 * 10**6, "cache_disk_bytes": 10**9, "context_tokens": 2048}
    model = write_tiny_model(folder / "tiny")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WARMFRONT_CACHE_DIR", str(folder / "cache"))
        patch.setattr("warmfront.server.service.load_engine", lambda *_: engine)
        patch.setattr("support.server_harness.Clock", lambda: lambda: now_s)
        with server(folder / "state", model, min_tokens=64, **sizes) as running:
            yield running


def ask(running, request, key="dummy"):
    """The tokens that were read from the cache, and the answer."""
    path, body = request
    body = body | {"model": "any", "max_tokens": 12, "temperature": 0}
    with running.http(key) as client:
        reply = client.post(path, json=body).raise_for_status().json()
    if "choices" in reply:
        read = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        return [read, reply["choices"][0]["message"]["content"]]
    return [reply["usage"]["cache_read_input_tokens"], reply["content"][0]["text"]]
