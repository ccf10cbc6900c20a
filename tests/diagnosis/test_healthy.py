"""Traffic that loses nothing, in shapes that look much like faults."""

import pytest

from tests.diagnosis.traffic import (
    HOUR_MARKER,
    MARKER,
    Chat,
    Log,
    assistant,
    request,
    text,
    tools,
    user,
    words,
)
from warmfront.report.summary import summarize

SYSTEM = words(2500, "system")


def marked(content):
    return user(text(content, MARKER))


def few_shot_examples(log):
    examples = [user(words(300, 1)), assistant(words(50, 2)), user(words(300, 3))]
    examples.append(assistant(text(words(50, 4), MARKER)))
    for n in range(4):
        log.send(request(SYSTEM, *examples, marked(words(40, ("ask", n)))))


def a_new_document_each_time(log):
    for n in range(4):
        document = text(f"Summarise this document.\n{words(3000, n)}", MARKER)
        log.send(request(SYSTEM, user(document, "Be brief.")))


def one_template_filled_for_each_customer(log):
    for n in range(6):
        log.send(request(f"{words(200, 'template')}\n{words(3000, n % 3)}", user(words(20, n))))


def questions_that_differ_only_in_an_order_number(log):
    for n in range(4):
        log.send(request(SYSTEM, marked(f"Where is order {7340021 + n}? {words(60, 'rest')}")))


def two_applications_greeted_alike(log):
    for n in range(6):
        system, own_tools = words(2500, n % 2), tools(2, n % 2)
        log.send(request(system, marked("Hello"), tools=own_tools))


def a_greeting_answered_before_the_log_began(log):
    log.send(request(SYSTEM, marked("Hello"), tools=tools(2)))
    history = [user("Hello"), assistant(words(30, "reply")), marked(words(30, "ask"))]
    log.send(request(words(2500, "other"), *history, tools=tools(2, "other")))


def two_applications_given_the_same_ticket(log):
    for n in range(6):
        system, own_tools = words(2500, n % 2), tools(2, n % 2)
        log.send(request(system, marked(words(200, ("ticket", n // 2))), tools=own_tools))


def conversations_that_open_alike(log):
    chats = [Chat(name, SYSTEM) for name in "abc"]
    for chat in chats:
        chat.messages = [user("Hi")]
        log.send(chat)
        chat.messages += [assistant("Hello! How can I help you today?"), user(words(30, chat.name))]
    for chat in chats * 3:
        log.send(chat)
        chat.talk()


def the_last_question_reworded(log):
    chat = Chat("a", SYSTEM)
    log.send(chat)
    log.send(chat.talk())
    chat.messages[-1]["content"][0]["text"] += " Please."
    log.send(chat)
    log.send(chat.talk())


def a_rewind(log):
    chat = Chat("a", SYSTEM)
    for _ in range(5):
        log.send(chat)
        chat.use_tools()
    log.send(chat.fork("b", 3).talk())


def history_replaced_by_a_summary(log):
    chat = Chat("a", SYSTEM)
    for _ in range(4):
        log.send(chat)
        chat.talk()
    chat.messages = [user(words(300, "summary"))]
    log.send(chat)
    log.send(chat.talk())


def a_summary_ahead_of_the_last_turns(log):
    chat = Chat("a", SYSTEM)
    for _ in range(8):
        log.send(chat)
        chat.use_tools()
    chat.messages = [user(words(300, "summary")), *chat.messages[-4:]]
    log.send(chat)
    log.send(chat.use_tools())


def a_system_prompt_for_each_user_greeted_alike(log):
    chats = [Chat(name, words(2500, name)) for name in "abc"]
    for chat in chats:
        chat.messages = [user("Hi")]
    for chat in chats * 3:
        log.send(chat)
        chat.talk()


def examples_picked_for_each_question(log):
    for n, picks in enumerate(["abcd", "defg", "hgai", "iahg", "mino"]):
        shots = [turn for k in picks for turn in (user(words(99, k)), assistant(words(40, k * 2)))]
        log.send(request(SYSTEM, *shots, marked(words(50, n))))


def a_title_from_a_smaller_model(log):
    chat = Chat("a", SYSTEM)
    log.send(chat)
    title = [text("Give this conversation a title.")]
    log.send(request(title, chat.messages[0], model="claude-haiku-4-5"))
    log.send(chat.talk())
    log.send(request(title, *chat.messages, model="claude-haiku-4-5"))
    log.send(chat.talk())


def a_retry_after_an_error(log):
    chat = Chat("a", SYSTEM)
    log.send(chat, status=529)
    log.send(chat, after_s=1)
    log.send(chat.talk(), status=429)
    log.send(chat, after_s=1)
    log.send(chat)


def the_same_conversation_in_two_workspaces(log):
    chat = Chat("a", SYSTEM)
    log.send(chat, workspace="one")
    log.send(chat.talk(), workspace="two", cold=True)


def a_log_that_starts_on_a_warm_cache(log):
    chat = Chat("a", SYSTEM)
    log.wire.answer(chat.body(), log.now_s, log.now_s)
    for _ in range(3):
        log.send(chat.talk())


SHAPES = [
    few_shot_examples,
    a_new_document_each_time,
    one_template_filled_for_each_customer,
    questions_that_differ_only_in_an_order_number,
    two_applications_greeted_alike,
    a_greeting_answered_before_the_log_began,
    two_applications_given_the_same_ticket,
    conversations_that_open_alike,
    the_last_question_reworded,
    a_rewind,
    history_replaced_by_a_summary,
    a_summary_ahead_of_the_last_turns,
    a_system_prompt_for_each_user_greeted_alike,
    examples_picked_for_each_question,
    a_title_from_a_smaller_model,
    a_retry_after_an_error,
    the_same_conversation_in_two_workspaces,
    a_log_that_starts_on_a_warm_cache,
]


@pytest.mark.parametrize("billed", [True, False])
@pytest.mark.parametrize("shape", SHAPES)
def test_no_alarm(shape, billed):
    for wire in ("anthropic", "converse", "chat", "gemini"):
        log = Log(wire, billed=billed)

        shape(log)

        assert log.causes == [None] * len(log.causes), wire


def test_a_pause_within_the_hour_that_was_paid_for():
    log, chat = Log(), Chat("a", marker=HOUR_MARKER)
    log.send(chat)

    assert log.send(chat.talk(), after_s=3599).miss is None


def test_a_request_that_only_warms_the_system_prompt():
    log, chat = Log(), Chat("a")
    log.send(chat.body() | {"messages": [user(".")], "max_tokens": 0})

    first = log.send(chat)

    assert (first.miss, first.predicted.read_tokens) == (None, first.billed.read_tokens)


@pytest.mark.parametrize(("tokens", "notes"), [(2000, []), (5000, ["cache_unused"])])
def test_an_unused_cache_is_noted_only_over_the_models_own_minimum(tokens, notes):
    log = Log()
    for n in range(3):
        log.send(request([text(words(tokens, n))], user("Hi"), model="claude-haiku-4-5"))

    assert [note.kind for note in summarize(log.diagnoses).notes] == notes
