"""What evaluation and load tools ask for: log-probabilities, choices, completions and tokens."""

import math
from functools import partial

import numpy as np
import openai
import pytest

from support.reference_transformer import reference_logits
from support.server_harness import server
from tests.server.fakes import CLOSE, EXACT, SAME_CUTS, EchoReply, Rig
from tests.server.prompts import PASSAGE
from warmfront.apis.answer import Delta
from warmfront.engine.base import Hardware
from warmfront.server.http.workspaces import read_keys
from warmfront.server.jobs import OfSibling

ASKED = [{"role": "system", "content": PASSAGE}, {"role": "user", "content": "Describe it."}]


@pytest.fixture(scope="module")
def small(tiny, tmp_path_factory):
    settings = {"min_tokens": 64, "hardware": Hardware(precision="f32"), "served_name": "house"}
    with server(tmp_path_factory.mktemp("state"), tiny, context_tokens=2000, **settings) as running:
        yield running


@pytest.fixture
def chat(served, key):
    return partial(served.openai(key).chat.completions.create, model="any", messages=ASKED)


def test_a_prompt_is_scored_as_a_naive_reference_scores_it(small, tiny, key):
    ids = np.random.default_rng(0).integers(3, 100, 300).tolist()
    logits = reference_logits(tiny, ids)[:, :271]
    expected = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    complete = partial(small.openai(key).completions.create, model="any", echo=True, logprobs=2)

    for _ in range(2):  # Though the second time it is cached.
        long, short = complete(prompt=[ids, ids[:9]], max_tokens=1, temperature=0).choices
        scores = long.logprobs.token_logprobs
        assert scores[0] is long.logprobs.top_logprobs[0] is None
        assert scores[1:300] == pytest.approx(expected[range(299), ids[1:]], abs=0.02)
        assert scores[300] == pytest.approx(expected[-1].max(), abs=0.02)
        best = [max(top.values()) for top in long.logprobs.top_logprobs[1:]]
        assert best == pytest.approx(expected.max(1), abs=0.02)
        assert (short.index, short.logprobs.token_logprobs[:9]) == (1, scores[:9])
    alone = complete(prompt="Héllo there", max_tokens=0)
    tokens, offsets = alone.choices[0].logprobs.tokens, alone.choices[0].logprobs.text_offset
    assert (alone.choices[0].text, alone.usage.completion_tokens) == ("Héllo there", 0)
    assert (tokens[:4], offsets[:4]) == (["H", r"bytes:\xc3", r"bytes:\xa9", "l"], [0, 1, 2, 2])


def test_completions_are_cached_streamed_and_stopped_as_chats_are(served, key):
    complete = partial(served.openai(key).completions.create, model="any", temperature=0)
    prompt = f"{PASSAGE}\n1, 2, 3,"
    first = complete(prompt=prompt, max_tokens=12)
    ids = served.http(key).post("/tokenize", json={"prompt": prompt}).json()["tokens"]
    *chunks, last = complete(
        prompt=ids, max_tokens=12, stream=True, stream_options={"include_usage": True}
    )
    stopped = complete(prompt=prompt, stop=" 6").choices[0]

    assert first.object == last.object == "text_completion"
    assert first.choices[0].text.startswith(" 4, 5, 6")
    assert "".join(chunk.choices[0].text for chunk in chunks) == first.choices[0].text
    assert 128 in [stored.length for stored, _ in served.service.store.listing()]
    assert last.usage.prompt_tokens_details.cached_tokens == len(ids) - 1
    assert (stopped.text, stopped.finish_reason) == (" 4, 5,", "stop")


def test_logprobs_spell_the_reply_whole_or_streamed(chat):
    fields = {"max_tokens": 9, "temperature": 0, "logprobs": True, "top_logprobs": 3}
    choice, chunks = chat(**fields).choices[0], list(chat(**fields, stream=True))

    tokens = choice.logprobs.content
    assert b"".join(bytes(each.bytes) for each in tokens).decode() == choice.message.content
    assert [each for chunk in chunks for each in chunk.choices[0].logprobs.content] == tokens
    for each in tokens:
        assert (each.top_logprobs[0].token, len(each.top_logprobs)) == (each.token, 3)
        assert 0 < sum(math.exp(top.logprob) for top in each.top_logprobs) <= 1.001


def test_choices_share_one_prefill_and_each_has_its_own_draws(served, chat, monkeypatch):
    engine, prefilled = served.service.engine, []

    def run(feeds, run=engine.run):
        prefilled.extend(len(feed.tokens) for feed in feeds if not feed.decoding)
        return run(feeds)

    monkeypatch.setattr(engine, "run", run)
    fields = {"max_tokens": 10, "seed": 5, "temperature": 1.5, "extra_body": {"ignore_eos": True}}
    reply = chat(n=4, **fields)
    assert sum(prefilled) == reply.usage.prompt_tokens + 3

    texts, streamed = [choice.message.content for choice in reply.choices], [""] * 4
    for chunk in chat(n=4, stream=True, **fields):
        streamed[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
    assert (len(set(texts)), reply.usage.completion_tokens, streamed) == (4, 40, texts)
    assert chat(**fields).choices[0].message.content == texts[0]


@pytest.mark.parametrize(
    "engine",
    [
        {"repeatability": EXACT},
        {"repeatability": SAME_CUTS},
        {"repeatability": CLOSE, "recurrent_pages": 2},
    ],
)
@pytest.mark.parametrize("strict", [False, True])
def test_more_choices_than_places_all_come_right_on_shared_pages(engine, strict):
    rig = Rig(strict=strict, **engine)
    call = rig.submit(("doc*", 2000), max_tokens=5)
    call.job.siblings = [EchoReply() for _ in range(11)]
    while not call.started:
        rig.scheduler.step()
    assert rig.engine.total_pages - rig.engine.free_pages < 63 + 8 * 4
    rig.finish()

    news = [each if isinstance(each, OfSibling) else OfSibling(0, each) for each in call.updates]
    texts = [[x.text for at, x in news if at == n and isinstance(x, Delta)] for n in range(12)]
    assert texts == [texts[0]] * 12
    assert len(texts[0]) == 5
    assert rig.engine.prefilled < 2003 + 11 * 5


def test_a_client_that_leaves_ends_all_its_choices():
    rig = Rig()
    call = rig.submit(("doc", 100), max_tokens=500)
    call.job.siblings = [EchoReply() for _ in range(11)]
    for _ in range(3):
        rig.scheduler.step()
    rig.scheduler.cancel(call.job)
    assert (rig.scheduler.busy, rig.used_pages) == (False, 0)


def test_a_bias_and_a_least_length_steer_the_reply(served, chat):
    ask = partial(
        chat, messages=[{"role": "user", "content": "Say hi."}], temperature=0, max_tokens=40
    )
    (token,) = served.http().post("/tokenize", json={"content": " pump"}).json()["tokens"]
    usual = ask().usage.completion_tokens

    assert usual < 25 < ask(extra_body={"min_tokens": 25}).usage.completion_tokens
    assert ask(extra_body={"ignore_eos": True}).usage.completion_tokens == 40
    assert ask(logit_bias={token: 100}).choices[0].message.content == " pump" * 40


def test_text_goes_to_tokens_and_back_in_either_servers_words(small):
    post, text = small.http().post, "<|im_start|>the é"
    ids = post("/tokenize", json={"content": text}).json()["tokens"]
    pieces = post("/v1/tokenize", json={"prompt": text, "with_pieces": True}).json()
    literal = post("/tokenize", json={"content": text, "parse_special": False}).json()["tokens"]
    counted = post("/v1/chat/completions/input_tokens", json={"messages": ASKED}).json()

    assert (ids[0], 1 in literal, pieces["count"], pieces["max_model_len"]) == (
        1,
        False,
        len(ids),
        2000,
    )
    assert pieces["tokens"][-1] == {"id": ids[-1], "piece": [0xA9]}
    assert post("/detokenize", json={"tokens": ids}).json() == {"content": text, "prompt": text}
    assert post("/tokenize", json={"messages": ASKED}).json()["count"] == counted["input_tokens"]


def test_the_model_goes_by_its_served_name_and_states_its_context(small):
    (card,) = small.openai().models.list()
    reply = small.openai().chat.completions.create(model="any", messages=ASKED, max_tokens=1)
    assert (card.id, reply.model, card.max_model_len) == ("house", "house", 2000)


@pytest.mark.parametrize(
    ("path", "fields", "message"),
    [
        ("/v1/completions", {"prompt": [5, 10**6]}, "ids below 271"),
        ("/v1/completions", {"prompt": [-1]}, "ids below 271"),
        ("/v1/completions", {"prompt": ""}, "at least one token"),
        ("/v1/completions", {"prompt": [5] * 2001}, "too long"),
        ("/v1/completions", {"prompt": ["a"] * 65, "n": 2}, "at most 128 choices"),
        ("/v1/completions", {"prompt": "a", "suffix": "b"}, "does not support suffix"),
        ("/v1/chat/completions", {"messages": ASKED, "logit_bias": {"271": 1}}, "end at 270"),
        ("/v1/chat/completions", {"messages": ASKED, "logit_bias": {"x": 1}}, "logit_bias"),
        ("/v1/chat/completions", {"messages": ASKED, "top_logprobs": 2}, "needs logprobs"),
        ("/v1/completions", {"prompt": "a", "ignore_eos": True, "json_schema": {}}, "a grammar"),
        ("/v1/responses", {"input": "Hi", "n": 2}, "does not support n"),
        ("/detokenize", {"tokens": [271]}, "from 0 to 270"),
        ("/tokenize", {}, "Field required"),
    ],
)
def test_a_bad_request_is_refused_by_name(small, path, fields, message):
    response = small.http().post(path, json=fields)
    assert (response.status_code, message in response.text) == (400, True)


def test_a_refusal_reaches_the_sdk_as_its_own_error(small):
    with pytest.raises(openai.BadRequestError, match="0 needs echo"):
        small.openai().completions.create(model="any", prompt="a", max_tokens=0)


def test_with_two_keys_the_console_heeds_the_same_one_as_the_api(tiny, tmp_path):
    (keys := tmp_path / "keys").write_text("sk-right")
    with server(tmp_path, tiny, keys=read_keys(keys)) as served:
        for key, bearer, status in (("sk-right", "sk-wrong", 200), ("sk-wrong", "sk-right", 401)):
            get = partial(served.http(key).get, headers={"authorization": f"Bearer {bearer}"})
            assert [get(path).status_code for path in ("/v1/models", "/console/api/overview")] == [
                status
            ] * 2
