"""Each cause and pattern as a short story, with its place, tokens and dollars."""

import pytest

from tests.diagnosis.traffic import (
    HOUR_MARKER,
    MARKER,
    WRITE_LOSS_USD,
    Chat,
    Log,
    assistant,
    cached,
    request,
    text,
    tools,
    user,
    words,
)
from tests.diagnosis.wires import WIRES
from warmfront.diagnosis import fixes

SYSTEM = words(2500, "system")


def ask(n):
    return user(words(20, ("ask", n)))


def second_turn(wire, before, after):
    """The miss of a conversation whose system prompt changes between its first two requests."""
    log = Log(wire)
    log.send(Chat("a", before))
    return log.send(Chat("a", after).talk()).miss


@pytest.mark.parametrize(
    ("before", "after", "offset", "pattern"),
    [
        ("Now: 2026-12-01T09:00:11Z", "Now: 2026-12-01T09:00:19Z", 23, "timestamp"),
        ("Today is Monday.", "Today is Tuesday.", 9, "timestamp"),
        ("It is March 9, 2026", "It is March 10, 2026", 12, "timestamp"),
        ("It is 9:59 AM", "It is 10:00 AM", 6, "timestamp"),
        ("t=1796000000", "t=1796000031", 10, "timestamp"),
        ("Heute: 30.11.2026", "Heute: 01.12.2026", 7, "timestamp"),
        ("Run 0b1f6c2e-77aa-4c1d", "Run c9d2e4f0-13bb-4a7e", 4, "id"),
        ("Session req_8Hq2LmZ4", "Session req_Tt71bXcA", 12, "id"),
        ("Be brief.", "Be  brief.", 3, "whitespace"),
        ("One\nTwo", "One\r\nTwo", 3, "whitespace"),
        ("é😀 Be brief.", "é😀 Be thorough.", 6, None),
        ("Use 3 sources.", "Use 4 sources.", 4, None),
    ],
)
def test_a_changed_text_is_found_to_the_character(before, after, offset, pattern):
    miss = second_turn("anthropic", f"{before} {SYSTEM}", f"{after} {SYSTEM}")

    assert (miss.cause, miss.path) == ("system_changed", "system.0.text")
    assert (miss.offset, miss.pattern) == (offset, pattern)
    assert miss.before.startswith(before)
    assert miss.after.startswith(after)


@pytest.mark.parametrize(
    ("wire", "path", "lost_tokens", "usd_per_million"),
    [
        ("anthropic", "system.0.text", 2812, 3.75 - 0.30),
        ("invoke", "system.0.text", 2812, 3.75 - 0.30),
        ("converse", "system.0.text", 2812, 3.75 - 0.30),
        ("chat", "messages.0.content", 2688, 2.00 - 0.50),
        ("responses", "input.0.content.0.text", 2812, None),
        ("gemini", "systemInstruction.parts.0.text", 2815, 0.30 - 0.03),
    ],
)
def test_each_provider_names_its_own_path_and_price(wire, path, lost_tokens, usd_per_million):
    miss = second_turn(wire, f"Time 09:00:11 {SYSTEM}", f"Time 09:00:45 {SYSTEM}")

    assert (miss.cause, miss.path, miss.offset) == ("system_changed", path, 11)
    assert (miss.pattern, miss.lost_tokens) == ("timestamp", lost_tokens)
    if usd_per_million:
        assert miss.lost_usd == pytest.approx(lost_tokens * usd_per_million / 1e6)


@pytest.mark.parametrize("wire", WIRES)
def test_one_shot_calls_under_a_timestamp(wire):
    log = Log(wire)

    for n in range(3):
        log.send(request(f"Time 09:00:1{n} {SYSTEM}", ask(n)))

    assert log.causes == [None, "system_changed", "system_changed"]
    assert log.diagnoses[-1].miss.pattern == "timestamp"


@pytest.mark.parametrize("wire", WIRES)
def test_reordered_tools(wire):
    log, chat = Log(wire), Chat("a", SYSTEM)
    log.send(chat)
    chat.fields["tools"].reverse()

    miss = log.send(chat.talk()).miss

    assert (miss.cause, miss.pattern) == ("tools_changed", "reordered_tools")
    assert (miss.before, miss.after) == ("tool_0", "tool_2")


@pytest.mark.parametrize("wire", WIRES)
def test_a_model_switch(wire):
    log, chat = Log(wire), Chat("a", SYSTEM)
    log.send(chat)
    chat.fields["model"] += "-mini"

    miss = log.send(chat.talk()).miss

    assert (miss.cause, miss.path) == ("model_changed", "model")


def test_key_order_in_a_tool_input():
    log, chat = Log(), Chat("a").use_tools()
    call = chat.messages[1]["content"][0]
    call["input"] = {"q": "x", "n": 1}
    log.send(chat)
    call["input"] = {"n": 1, "q": "x"}

    miss = log.send(chat.talk()).miss

    assert (miss.cause, miss.pattern) == ("messages_changed", "key_order")
    assert (miss.path, miss.before, miss.after) == ("messages.1.content.0.input", "q, n", "n, q")


@pytest.mark.parametrize("at", range(5))
@pytest.mark.parametrize("grow", [Chat.talk, Chat.use_tools])
def test_an_edit_is_found_in_any_message(grow, at):
    log, chat = Log(), grow(grow(Chat("a")))
    log.send(chat)
    block = chat.messages[at]["content"][0]
    field = next(name for name in ("text", "content", "name") if name in block)
    block[field] += "!"

    miss = log.send(grow(chat)).miss

    assert (miss.cause, miss.path) == ("messages_changed", f"messages.{at}.content.0.{field}")
    assert miss.offset == len(block[field]) - 1


def test_a_partial_miss_loses_only_what_lies_past_the_read():
    log, chat = Log(), Chat("a")
    first = log.send(chat)
    second = log.send(chat.use_tools())
    chat.messages[2]["content"][0]["content"] += " more"

    third = log.send(chat.talk())

    assert third.billed.read_tokens == cached(first)
    assert third.miss.lost_tokens == cached(second) - cached(first) == 300
    assert third.miss.lost_usd == pytest.approx(300 * WRITE_LOSS_USD)
    assert (third.miss.path, third.miss.offset) == ("messages.2.content.0.content", 1119)


@pytest.mark.parametrize(
    ("fields", "path"),
    [
        ({"tool_choice": {"type": "any"}}, "tool_choice"),
        ({"thinking": {"type": "adaptive"}}, "thinking"),
        ({"output_config": {"effort": "low"}}, "output_config.effort"),
    ],
)
def test_a_setting_loses_the_messages_and_keeps_the_system_prompt(fields, path):
    log, chat = Log(billed=False), Chat("a")
    log.send(chat)
    chat.fields |= fields

    second = log.send(chat.talk())

    assert (second.miss.cause, second.miss.path) == ("settings_changed", path)
    assert [each.role for each in second.miss.outline if each.lost] == ["user"]


def test_the_first_image():
    log, chat = Log(billed=False), Chat("a")
    log.send(chat)
    chat.talk().messages[-1]["content"].append({"type": "image", "source": {"data": "AAAA"}})

    miss = log.send(chat).miss

    assert (miss.cause, miss.path) == ("settings_changed", "images")


def test_a_model_that_strips_earlier_thinking():
    log, chat = Log(billed=False), Chat("a", model="claude-sonnet-4-5")
    log.send(chat)
    thinking = {"type": "thinking", "thinking": words(50, 1), "signature": "x"}
    chat.use_tools().messages[1]["content"].insert(0, thinking)
    log.send(chat)

    miss = log.send(chat.talk()).miss

    assert log.causes == [None, None, "messages_changed"]
    assert "drops earlier thinking" in miss.fix


def test_a_beta_header_explains_only_a_miss_that_was_billed():
    log, chat = Log(), Chat("a")
    log.send(chat)
    log.send(chat.talk(), headers={"anthropic-beta": "one"})

    miss = log.send(chat.talk(), headers={"anthropic-beta": "two"}, cold=True).miss

    assert log.causes == [None, None, "settings_changed"]
    assert (miss.path, miss.before, miss.after) == ("headers.anthropic-beta", "one", "two")


@pytest.mark.parametrize(
    ("wire", "marker", "ttl_s"),
    [
        ("anthropic", MARKER, 300),
        ("anthropic", HOUR_MARKER, 3600),
        ("converse", HOUR_MARKER, 3600),
        ("chat", MARKER, 1800),
        ("responses", MARKER, 1800),
    ],
)
@pytest.mark.parametrize("bodies", [True, False])
def test_expiry(wire, marker, ttl_s, bodies):
    log, chat = Log(wire, bodies=bodies), Chat("a", marker=marker)

    for after_s in (0, ttl_s - 1, ttl_s - 1, ttl_s):
        log.send(chat.talk(), after_s, conversation="a")

    assert log.causes == [None, None, None, "expired"]


def test_a_lost_hour_is_priced_at_the_hour_rate():
    log, chat = Log(), Chat("a", marker=HOUR_MARKER)
    first = log.send(chat)

    miss = log.send(chat.talk(), 4000).miss

    assert miss.lost_usd == pytest.approx(cached(first) * (6.00 - 0.30) / 1e6)


def test_gemini_publishes_no_lifetime_so_none_is_blamed():
    log, chat = Log("gemini"), Chat("a", SYSTEM)
    log.send(chat)

    miss = log.send(chat.talk(), 4000).miss

    assert (miss.cause, miss.fix) == ("unexplained", fixes.BEST_EFFORT)


def test_a_change_after_an_expiry_is_an_expiry():
    log, chat = Log(), Chat("a")
    log.send(chat)
    log.send(chat.use_tools())
    chat.messages[2]["content"][0]["content"] = "[cleared]"

    assert log.send(chat.talk(), 400).miss.cause == "expired"


@pytest.mark.parametrize(("blocks", "cause"), [(18, None), (19, "out_of_lookback")])
def test_a_long_turn(blocks, cause):
    log, chat = Log(), Chat("a")
    log.send(chat)
    chat.messages += [assistant("Send them."), user(*(words(9, n) for n in range(blocks)))]

    second = log.send(chat)

    assert log.causes == [None, cause]
    assert second.miss is None or second.miss.lost_tokens == 100


@pytest.mark.parametrize("wire", WIRES)
def test_a_cold_burst(wire):
    log = Log(wire)

    for n, after_s in enumerate((0, 0.1, 0.1, 2)):
        log.send(request(SYSTEM, ask(n)), after_s)

    assert log.causes == [None, "concurrent_write", "concurrent_write", None]


def test_a_burst_without_first_token_times_is_not_guessed():
    log = Log()

    for n in range(2):
        miss = log.send(request(SYSTEM, ask(n)), 0.1, first_token_time=None).miss

    assert (miss.cause, miss.fix) == ("unexplained", fixes.UNTIMED)


@pytest.mark.parametrize("billed", [True, False])
def test_a_short_prefix(billed):
    log = Log(billed=billed)

    for n in range(2):
        miss = log.send(request(words(600, "short"), ask(n))).miss

    assert log.causes == [None, "below_minimum"]
    assert "1,024" in miss.fix


@pytest.mark.parametrize("wire", ["anthropic", "converse"])
@pytest.mark.parametrize("billed", [True, False])
def test_no_marker_at_all(wire, billed):
    log = Log(wire, billed=billed)

    for n in range(2):
        miss = log.send(request([text(SYSTEM)], ask(n))).miss

    assert log.causes == [None, "no_marker"]
    assert miss.lost_tokens == pytest.approx(2500, rel=0.02)
    assert miss.lost_usd == pytest.approx(miss.lost_tokens * (3.00 - 0.30) / 1e6)


def test_a_growing_conversation_with_a_marker_on_the_system_prompt_only():
    log, chat = Log(), Chat("a")

    for _ in range(3):
        last = log.send(request(SYSTEM, *chat.talk(400, 400).messages))

    assert log.causes == [None, None, "no_marker"]
    assert (last.miss.path, last.miss.lost_tokens) == ("messages.4.content.0", 1700)


def test_a_document_and_its_question_in_one_block():
    log = Log()

    for n in range(2):
        body = request([], user(text(f"{SYSTEM} {n} {words(20, n)}", MARKER)))
        miss = log.send(body).miss

    assert (miss.cause, miss.fix, miss.offset) == ("no_marker", fixes.UNSPLIT, len(SYSTEM) + 1)


def test_a_provider_that_lost_its_cache():
    log, chat = Log(), Chat("a")
    first = log.send(chat)

    second = log.send(chat.talk(), cold=True)

    assert second.predicted.read_tokens == second.miss.lost_tokens == cached(first)
    assert (second.miss.cause, second.miss.fix) == ("unexplained", fixes.RULES_SAY_HIT)


def test_a_failed_request_writes_nothing_and_costs_nothing():
    log, chat = Log(), Chat("a")

    failed, retry = log.send(chat, status=529), log.send(chat)

    assert (failed.cost, any(failed.usage), failed.verdict) == (None, False, "failed")
    assert (retry.predicted.read_tokens, retry.miss) == (0, None)


def test_a_prediction_never_uses_its_own_bill():
    billed, unbilled, chat = Log(), Log(), Chat("a")
    billed.send(chat)
    unbilled.send(chat)
    chat.talk()

    with_bill, without = billed.send(chat, cold=True), unbilled.send(chat, response=None)

    assert with_bill.predicted.usage == without.predicted.usage
    assert not without.estimated


def test_without_a_bill_sizes_are_marked_as_estimates():
    log, chat = Log(billed=False), Chat("a")
    log.send(chat)

    second = log.send(chat.talk())

    assert second.estimated
    assert second.predicted.read_tokens == pytest.approx(2310, rel=0.1)


def test_excerpts_can_be_left_out():
    log = Log(excerpts=False)
    log.send(Chat("a", f"Secret one. {SYSTEM}"))

    miss = log.send(Chat("a", f"Secret two. {SYSTEM}").talk()).miss

    assert miss.offset == 7
    assert "Secret" not in repr(miss)


def test_a_fault_in_one_application_is_not_blamed_on_its_neighbour():
    log = Log()
    healthy = Chat("b", words(2000, "other"), tools=tools(2, "other"))

    for turn in range(3):
        faulty = Chat("a", f"Time 09:00:1{turn} {SYSTEM}")
        for _ in range(turn):
            faulty.talk()
        log.send(faulty)
        log.send(healthy.talk())

    assert log.causes == [None, None, "system_changed", None, "system_changed", None]
    assert len({each.conversation for each in log.diagnoses}) == 2


@pytest.mark.parametrize(
    ("fields", "cause"),
    [({"tools": tools(4)}, "tools_changed"), ({"model": "claude-sonnet-5"}, "model_changed")],
)
def test_a_change_after_an_opening_that_another_conversation_went_on_from(fields, cause):
    log, first, second = Log(), Chat("a", SYSTEM), Chat("b", SYSTEM)
    first.messages, second.messages = [user("Hi")], [user("Hi")]
    log.send(first)
    opening = log.send(second)
    log.send(first.talk())
    second.fields |= fields

    miss = log.send(second.talk()).miss
    log.send(second.talk())

    assert log.causes == [None, None, None, cause, None]
    assert miss.lost_tokens == cached(opening)


def test_a_summary_that_is_rewritten_with_each_turn_is_no_compaction():
    log, chat = Log(), Chat("a", SYSTEM)
    for turn in range(4):
        chat.messages = [user(words(300, ("summary", turn))), *chat.messages[1:][-6:]]
        log.send(chat if turn else chat.talk().talk().talk())
        chat.talk()

    assert log.causes == [None, *["messages_changed"] * 3]


def test_one_shot_calls_under_a_timestamp_that_alternate_between_two_models():
    log = Log()
    for n in range(6):
        model = ("claude-sonnet-4-6", "claude-sonnet-5")[n % 2]
        log.send(request(f"It is 09:0{n}. {SYSTEM}", ask(n), model=model))

    assert log.causes == [None, None, *["system_changed"] * 4]


@pytest.mark.parametrize("marks_tools", [False, True])
def test_a_timestamp_is_a_loss_even_where_nobody_marks_the_text_behind_it(marks_tools):
    log, defined = Log(), tools(20)
    if marks_tools:
        defined[-1]["cache_control"] = MARKER
    bodies = [request([text(f"Time 09:00:1{n} {SYSTEM}")], ask(n), tools=defined) for n in range(4)]

    first, *later = (log.send(body) for body in bodies[:3])

    assert first.miss is None
    for each in later:
        assert (each.miss.cause, each.miss.pattern) == ("system_changed", "timestamp")
        # All but the question. It was paid for as plain input, with no premium for a write.
        assert each.miss.lost_tokens == pytest.approx(each.usage.uncached_tokens - 20, rel=0.02)
        assert each.miss.lost_usd == pytest.approx(each.miss.lost_tokens * 2.7e-6)
    late = log.send(bodies[3], after_s=300).miss
    assert late is None or late.cause == "expired"


def test_unmarked_prompts_that_share_only_a_timestamp_lose_nothing():
    log = Log()
    bodies = [request([text(f"Time 09:00:1{n} {words(2500, n)}")], ask(n)) for n in range(3)]

    assert [log.send(body).miss for body in bodies] == [None] * 3
