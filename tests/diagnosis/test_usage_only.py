"""What bills alone can tell, and content that the provider holds."""

import pytest

from tests.diagnosis.traffic import START_S, Chat, Log, cached, request, user, words

GEMINI = "https://gemini.invalid/v1beta"


@pytest.mark.parametrize(("conversation", "last"), [("a", "unexplained"), (None, None)])
def test_one_conversation_with_or_without_its_id(conversation, last):
    log, chat = Log(bodies=False), Chat("a")

    for after_s, cold in ((0, False), (10, False), (400, False), (10, False), (10, True)):
        log.send(chat.talk(), after_s, cold=cold, conversation=conversation)

    assert log.causes == [None, None, "expired", None, last]
    assert log.diagnoses[2].miss.lost_tokens == cached(log.diagnoses[1])
    assert len({each.conversation for each in log.diagnoses}) == 1


def test_nameless_conversations_are_told_apart_by_what_they_read():
    log = Log(bodies=False)
    chats = [Chat(name, words(2000 + 70 * n, name)) for n, name in enumerate("abc")]

    for chat in chats * 3:
        log.send(chat.talk())

    names = [each.conversation for each in log.diagnoses]
    assert names == ["log:1", "log:2", "log:3"] * 3
    assert not any(log.causes)


def test_among_several_nameless_conversations_a_cold_request_is_not_guessed():
    log, first, second = Log(bodies=False), Chat("a"), Chat("b", words(1500, "b"))
    for chat in (first, second) * 2:
        log.send(chat.talk())

    assert log.send(first.talk(), 400).miss is None


def test_the_same_size_written_again():
    log = Log(bodies=False)

    for n, after_s in enumerate((0, 0.1, 5, 400)):
        log.send(request(words(2000, "document"), user(words(20 + n, n))), after_s)

    assert log.causes == [None, "concurrent_write", None, "expired"]


def test_a_shorter_prompt_was_compacted_and_lost_nothing():
    log, chat = Log(bodies=False), Chat("a")
    log.send(chat.talk(2000), conversation="a")

    assert log.send(Chat("summary"), conversation="a").miss is None


def test_a_model_switch_shows_in_the_bills():
    log, chat = Log(bodies=False), Chat("a")
    log.send(chat, conversation="a")
    chat.fields["model"] = "claude-opus-5"

    assert log.send(chat.talk(), conversation="a").miss.cause == "model_changed"


def test_responses_that_openai_holds_are_followed_by_id():
    log = Log()

    for n, (after_s, read) in enumerate(((0, 0), (10, 2944), (2000, 0))):
        body = {"model": "gpt-4.1", "input": words(3000 if n == 0 else 20, n)}
        usage = {"input_tokens": 3000 + 100 * n, "input_tokens_details": {"cached_tokens": read}}
        log.now_s += after_s
        log.add(
            {
                "time": log.now_s,
                "request": body | ({"previous_response_id": f"r{n - 1}"} if n else {}),
                "response": {"id": f"r{n}", "usage": usage},
            }
        )

    assert [each.predicted.read_tokens for each in log.diagnoses] == [0, 2944, 0]
    assert log.causes == [None, None, "expired"]


def test_an_explicit_gemini_cache_costs_its_input_and_its_storage():
    log, contents = Log(), [{"role": "user", "parts": [{"text": "A long film."}]}]
    created = log.add(
        {
            "time": START_S,
            "url": f"{GEMINI}/cachedContents",
            "request": {"model": "models/gemini-2.5-flash", "contents": contents, "ttl": "7200s"},
            "response": {"name": "cachedContents/a", "usageMetadata": {"totalTokenCount": 100_000}},
        }
    )
    usage = {"promptTokenCount": 100_020, "cachedContentTokenCount": 100_000}

    used = log.add(
        {
            "time": START_S + 60,
            "url": f"{GEMINI}/models/gemini-2.5-flash:generateContent",
            "request": {"contents": "Who is in it?", "cachedContent": "cachedContents/a"},
            "response": {"usageMetadata": usage},
        }
    )

    assert created.cost.input_usd == pytest.approx(0.1 * 0.30 + 0.1 * 2 * 1.00)
    assert (used.predicted.read_tokens, used.miss) == (100_000, None)
    assert used.cost.input_usd == pytest.approx(0.1 * 0.03 + 20 * 0.30 / 1e6)
