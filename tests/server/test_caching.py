"""The caching rules, as the official SDKs see them on the real model and on the torch engine."""

from concurrent.futures import ThreadPoolExecutor
from shutil import copy

import pytest

from support.engine_driver import TORCH
from support.server_harness import TEST_MODEL, wait_until
from tests.engine.architectures import write_architecture
from tests.server.on_torch import torch_server
from tests.server.prompts import (
    FIVE_MINUTES,
    ONE_HOUR,
    PASSAGE,
    body,
    greedy,
    split,
    text,
    total,
    user,
    words,
)
from warmfront.chat.vocabulary import Vocabulary
from warmfront.demo.tour import QUESTIONS, document
from warmfront.models.loading import load_model
from warmfront.server.cuts import replies_equal_prefill


@pytest.fixture(scope="module", params=["real", TORCH])
def served(request, tmp_path_factory):
    """On torch the weights are tiny and random, and only the tokenizer is the real model's."""
    if request.param == "real":
        yield request.getfixturevalue("served")
        return
    folder = write_architecture(tmp_path_factory.mktemp("model"), "llama", vocab_size=49152)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        copy(load_model(TEST_MODEL).path / name, folder)
    with torch_server(tmp_path_factory.mktemp("state"), folder, min_tokens=64) as running:
        yield running


@pytest.fixture
def client(served, key):
    return served.anthropic(key)


@pytest.fixture
def prefilled(served, monkeypatch):
    """The size of each prompt feed that reaches the model."""
    engine, sizes = served.service.engine, []

    def run(feeds, run=engine.run):
        sizes.extend(len(feed.tokens) for feed in feeds if not feed.decoding)
        return run(feeds)

    served.on_worker(lambda: [*iter(served.service.worker.scheduler.next_turns.work, False)])
    monkeypatch.setattr(engine, "run", run)
    return sizes


def test_three_questions_write_once_and_read_twice(client):
    requests = [body(question, document()) for question in QUESTIONS]
    first, *rest = replies = [client.messages.create(**request) for request in requests]
    size = first.usage.cache_creation_input_tokens
    assert 2850 < size < 3000
    assert [split(reply) for reply in replies] == [(0, size), (size, 0), (size, 0)]
    del requests[2]["max_tokens"]
    assert total(rest[1]) == client.messages.count_tokens(**requests[2]).input_tokens


def test_each_turn_reads_what_the_last_one_read_and_wrote(client):
    messages, cached = [], 0
    for question in QUESTIONS:
        messages.append(user(question))
        request = body(marker=None, messages=messages, cache_control=FIVE_MINUTES, max_tokens=6)
        reply = greedy(client, **request)
        assert reply.usage.cache_read_input_tokens == cached < sum(split(reply))
        cached = sum(split(reply))
        messages.append({"role": "assistant", "content": reply.content})


@pytest.mark.parametrize("bridged", [False, True])
def test_a_turn_of_25_blocks_needs_a_marker_inside_the_window(client, bridged):
    _, system_size = split(client.messages.create(**body()))
    first = client.messages.create(**body(messages=[user(text("Notes follow.", FIVE_MINUTES))]))
    notes = [text(f"Note {index}.") for index in range(25)]
    for index in (10, 24) if bridged else (24,):
        notes[index]["cache_control"] = FIVE_MINUTES
    turns = [user("Notes follow."), {"role": "assistant", "content": "Go on."}, user(*notes)]
    read, _ = split(client.messages.create(**body(messages=turns)))
    assert read == (sum(split(first)) if bridged else system_size)


@pytest.mark.parametrize(("marker", "ttl_s"), [(FIVE_MINUTES, 300), (ONE_HOUR, 3600)])
def test_a_read_renews_a_lifetime_and_a_pause_ends_it(served, client, marker, ttl_s):
    _, size = split(client.messages.create(**body(marker=marker)))
    for _ in range(2):
        served.clock.advance(ttl_s - 60)
        assert split(client.messages.create(**body(marker=marker))) == (size, 0)
    served.clock.advance(ttl_s)
    late = client.messages.with_raw_response.create(**body(marker=marker))
    assert split(late.parse()) == (0, size)
    assert late.headers["warmfront-cache-miss"].startswith("expired")


def test_mixed_lifetimes_are_billed_and_expire_apart(served, client):
    request = body(marker=ONE_HOUR, messages=[user(text("How high is it?", FIVE_MINUTES))])
    written = client.messages.create(**request).usage.cache_creation
    hour, minutes = written.ephemeral_1h_input_tokens, written.ephemeral_5m_input_tokens
    assert hour > 150 > minutes > 0
    served.clock.advance(301)
    assert split(client.messages.create(**request)) == (hour, minutes)


def test_keys_share_nothing_but_model_names_do(served, client, key):
    _, size = split(client.messages.create(**body()))
    assert split(served.anthropic(f"{key}-other").messages.create(**body())) == (0, size)
    assert split(client.messages.create(**body(model="claude-haiku-4-5"))) == (size, 0)


def test_a_short_prefix_is_silently_left_uncached(client):
    assert [split(client.messages.create(**body(system="Be brief."))) for _ in "12"] == [(0, 0)] * 2


def test_the_attribution_block_is_ignored(client):
    def ask(nonce):
        system = [text(f"x-anthropic-billing-header: cch={nonce}"), text(PASSAGE, FIVE_MINUTES)]
        return client.messages.create(**body() | {"system": system})

    _, size = split(client.messages.create(**body()))
    assert split(ask(1)) == split(ask(2)) == (size, 0)


def test_warming_gives_no_content_and_the_next_request_reads(client):
    warmed = client.messages.create(**body("warm", max_tokens=0))
    assert (warmed.content, warmed.stop_reason, warmed.usage.output_tokens) == ([], "max_tokens", 0)
    assert split(client.messages.create(**body())) == split(warmed)[::-1] != (0, 0)


def test_a_hit_neither_recomputes_nor_retokenises_the_prefix(client, prefilled, monkeypatch):
    client.messages.create(**body("One?"))
    prefilled.clear()
    tokenised = []

    def encode(self, *arguments, encode=Vocabulary.encode, **options):
        tokenised.extend(ids := encode(self, *arguments, **options))
        return ids

    monkeypatch.setattr(Vocabulary, "encode", encode)
    hit = client.messages.create(**body("Two?"))
    assert sum(prefilled) <= len(tokenised) == hit.usage.input_tokens < 20


def test_a_cold_burst_is_prefilled_once(client, prefilled):
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda i: client.messages.create(**body(f"Q{i}?")), range(8)))
    size = sum(split(replies[0]))
    assert sorted(map(split, replies)) == [(0, size)] + [(size, 0)] * 7
    assert size < sum(prefilled) <= size + sum(reply.usage.input_tokens for reply in replies)


@pytest.mark.parametrize("tail", [None, " The", ""])
def test_greedy_text_is_the_same_cold_cached_and_unmarked(client, tail):
    """A prefilled reply has no framing after it, so its tail can be one token, or none."""

    def ask(marker):
        request = body(marker=marker, max_tokens=12)
        if tail is not None:
            start = [text("Well.", marker), *([text(tail)] if tail else [])]
            request["messages"].append({"role": "assistant", "content": start})
        return greedy(client, **request)

    unmarked, cold, cached = ask(None), ask(FIVE_MINUTES), ask(FIVE_MINUTES)
    assert words(unmarked) == words(cold) == words(cached) != ""
    assert split(cached) == split(cold)[::-1] != split(unmarked)
    if tail is not None:
        assert cached.usage.input_tokens == len(tail.split())


def test_the_next_turn_computes_only_its_new_text_and_answers_the_same(served, client, prefilled):
    request = body(marker=None, cache_control=FIVE_MINUTES, max_tokens=12)
    first = greedy(client, **request)
    if not replies_equal_prefill(served.service.engine.info):  # Else the reply is kept.
        wait_until(lambda: sum(prefilled) >= total(first) + first.usage.output_tokens - 1)
    served.on_worker(prefilled.clear)
    request["messages"] += [{"role": "assistant", "content": first.content}, user("And why?")]
    second = greedy(client, **request)
    assert prefilled[0] <= total(second) - total(first) - first.usage.output_tokens + 1
    assert split(second)[0] == sum(split(first))
    del request["cache_control"]
    assert words(greedy(client, **request)) == words(second)


def test_a_miss_is_named_in_a_header_and_in_diagnostics(client):
    def ask(minute, previous):
        request = body(system=f"Time: 2027-03-01T10:{minute}:00Z\n{PASSAGE}")
        diagnostics = {"previous_message_id": previous}
        return client.messages.with_raw_response.create(**request, diagnostics=diagnostics)

    first = ask(15, None)
    assert first.parse().diagnostics is None
    assert "warmfront-cache-miss" not in first.headers
    second = ask(16, first.parse().id)
    header = second.headers["warmfront-cache-miss"]
    assert header.startswith("system_changed; path=system.0.text; offset=21; pattern=timestamp")
    reason = second.parse().diagnostics.cache_miss_reason
    assert reason.type == "system_changed"
    assert reason.cache_missed_input_tokens >= sum(split(first.parse()))
    assert ask(16, second.parse().id).parse().diagnostics is None
    unknown = ask(16, "msg_unknown").parse().diagnostics.cache_miss_reason
    assert unknown.type == "previous_message_not_found"


def test_diagnostics_do_not_reach_into_another_workspace(served, client, key):
    mine = client.messages.create(**body(), diagnostics={"previous_message_id": None})
    theirs = served.anthropic(f"{key}-other").messages.create(
        **body(), diagnostics={"previous_message_id": mine.id}
    )
    assert theirs.diagnostics.cache_miss_reason.type == "previous_message_not_found"


def test_chat_completions_report_what_was_reused(served, key):
    def ask(content, **fields):
        messages = [{"role": "user", "content": content}]
        create = served.openai(key).chat.completions.create
        reply = create(model="m", messages=messages, max_tokens=6, temperature=0, **fields)
        return reply.usage.prompt_tokens_details.cached_tokens, reply.choices[0].message.content

    long = document()[:1500]
    (cold, answer), repeated = ask(long), ask(long)
    assert (cold, repeated[1]) == (0, answer)
    assert 384 < repeated[0] < 512
    assert 256 < ask(long[:1000] + " What is this?")[0] < 384
    assert ask(long, prompt_cache_key="another")[0] == 0
