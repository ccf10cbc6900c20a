"""The ways in which caches are known to break in real clients and gateways."""

import pytest

from tests.diagnosis.traffic import (
    HOUR_MARKER,
    MARKER,
    MODEL,
    Chat,
    Log,
    assistant,
    call,
    request,
    result,
    text,
    tools,
    user,
    words,
)
from tests.logs.samples import message_events, sse
from warmfront.report.summary import summarize

SYSTEM = words(2500, "system")
U1, U2, U3, A1, A2 = (words(150, name) for name in ("u1", "u2", "u3", "a1", "a2"))


def marked(*contents):
    return user(*contents[:-1], text(contents[-1], MARKER))


def last_miss(*bodies, wire="anthropic", after_s=10):
    log = Log(wire)
    for body in bodies:
        log.send(body, after_s)
    assert not any(log.causes[:-1])
    return log.diagnoses[-1].miss


def summed_up(miss):
    return miss and (miss.cause, miss.path, miss.pattern)


def test_a_resumed_system_message_as_a_string_is_no_change():
    note = words(40, "note")
    first = request(SYSTEM, user(U1), {"role": "system", "content": [text(note, MARKER)]})
    resumed = [user(U1), {"role": "system", "content": note}, assistant(A1), marked(U2)]

    assert last_miss(first, request(SYSTEM, *resumed)) is None


def test_injected_context_lands_in_another_message():
    context = words(200, "context")
    first = request(SYSTEM, user(context, U1), assistant(A1), marked(U2))
    history = [user(U1), assistant(A1), user(U2), assistant(A2)]

    miss = last_miss(first, request(SYSTEM, *history, marked(context, U3)))

    assert (miss.cause, miss.path) == ("messages_changed", "messages.0.content.0.text")
    assert miss.lost_tokens == 650


def test_an_old_tool_result_is_cut_shorter():
    output, start = words(900, "output"), [user(U1), assistant(call("a"))]
    first = request(SYSTEM, *start, user(result("a", output) | {"cache_control": MARKER}))
    second = request(SYSTEM, *start, user(result("a", output[:200])), assistant(A2), marked(U2))

    miss = last_miss(first, second)

    assert summed_up(miss) == (
        "messages_changed",
        "messages.2.content.0.content",
        "trimmed_history",
    )
    assert miss.offset == 200


@pytest.mark.parametrize("wire", ["anthropic", "converse"])
def test_a_window_slides(wire):
    first = request(SYSTEM, user(U1), assistant(A1), marked(U2))
    second = request(SYSTEM, user(U2), assistant(A2), marked(U3))

    miss = last_miss(first, second, wire=wire)

    assert summed_up(miss) == ("messages_changed", "messages.0.content.0.text", "trimmed_history")


@pytest.mark.parametrize(
    ("one", "other"),
    [("Directory: /srv/shop", "Directory: /srv/blog"), (words(300, "run"), words(300, "next"))],
    ids=["directory", "instructions"],
)
def test_something_varies_at_the_end_of_the_marked_system_block(one, other):
    bodies = (request(f"{SYSTEM}\n{each}", user(U1), tools=tools(3)) for each in (one, other))

    miss = last_miss(*bodies)

    assert (miss.cause, miss.path) == ("system_changed", "system.0.text")
    assert len(SYSTEM) < miss.offset < len(SYSTEM) + 20


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("x-anthropic-billing-header: cch=", None),
        ("x-client-checksum: cch=", ("system_changed", "system.0.text", "id")),
    ],
)
def test_a_checksum_in_the_first_system_block(header, expected):
    first = request([text(f"{header}0a1b2;"), text(SYSTEM, MARKER)], marked(U1))
    system = [text(f"{header}9f8e7;"), text(SYSTEM, MARKER)]
    second = request(system, user(U1), assistant(A1), marked(U2))

    assert summed_up(last_miss(first, second)) == expected


def test_tools_come_back_in_another_order_after_a_restart():
    first = request(SYSTEM, user(U1), tools=tools(2))

    miss = last_miss(first, request(SYSTEM, user(U2), tools=tools(2)[::-1]))

    assert summed_up(miss) == ("tools_changed", "tools.0", "reordered_tools")


@pytest.mark.parametrize("joined", [True, False])
def test_a_gateway_moves_a_system_message_to_the_top(joined):
    note = "The user has switched to plan mode."
    system = f"{SYSTEM}\n\n{note}" if joined else [text(SYSTEM), text(note, MARKER)]
    second = request(system, user(U1), assistant(A1), marked(U2))

    miss = last_miss(request(SYSTEM, marked(U1)), second)

    assert (miss.cause, miss.pattern) == ("system_changed", "moved_system_message")


def test_a_gateway_shuffles_the_keys_of_a_schema():
    shuffled = tools(2)
    schema = shuffled[1]["input_schema"]
    schema["properties"] = dict(reversed(schema["properties"].items()))

    miss = last_miss(*(request(SYSTEM, user(U1), tools=each) for each in (tools(2), shuffled)))

    assert summed_up(miss) == ("tools_changed", "tools.1.input_schema.properties", "key_order")


def test_a_gateway_drops_the_markers_for_an_opaque_profile():
    log, profile = Log("invoke"), "arn:aws:bedrock:eu-west-1:1:application-inference-profile/a1"
    url = f"https://bedrock.invalid/model/{profile}/invoke"
    response = {"usage": {"input_tokens": 2653, "output_tokens": 5}}

    for _ in range(2):
        miss = log.send(request(SYSTEM, user(U1)), url=url, response=response).miss

    summary = summarize(log.diagnoses)
    assert (miss.cause, miss.lost_usd) == ("unexplained", None)
    assert [note.kind for note in summary.notes] == ["markers_do_nothing"]
    assert summary.unpriced == {profile: 2}


def test_claude_behind_an_openai_route_gets_no_marker():
    log, messages = Log(), [{"role": "system", "content": SYSTEM}, user(U1)]

    for prompt_tokens, added in ((2653, []), (2953, [assistant(A1), user(U2)])):
        body = {"model": f"anthropic/{MODEL}", "messages": messages + added}
        usage = {"prompt_tokens": prompt_tokens, "completion_tokens": 5}
        miss = log.add({"request": body, "response": {"usage": usage}}).miss

    assert log.causes == [None, "no_marker"]
    assert miss.lost_usd == pytest.approx(2650 * (3.00 - 0.30) / 1e6, rel=0.01)


def test_a_router_sends_a_live_hour_to_another_backend():
    log, body = Log(), request([text(SYSTEM, HOUR_MARKER)], user(U1))
    log.send(body)

    miss = log.send(body, 360, cold=True).miss

    assert miss.cause == "unexplained"
    assert "switches accounts" in miss.fix


def test_a_subagent_outlasts_its_entry_while_siblings_keep_the_head_warm():
    log, slow = Log(), Chat("slow")
    log.send(slow)
    log.send(Chat("sibling"), 200)

    miss = log.send(slow.talk(), 160).miss

    assert (miss.cause, miss.lost_tokens) == ("expired", 100)


def test_a_request_right_after_the_first_finished_misses():
    log, body = Log(), request(SYSTEM, user(U1))
    log.send(body)

    assert log.send(body, 4, cold=True).miss.cause == "unexplained"


def test_parallel_lanes_rewrite_shared_text_that_no_marker_ends():
    log, shared = Log(), words(3000, "shared")
    log.send(request(SYSTEM, user("Warm up.")))

    for lane, after_s in enumerate((10, 0.1, 0.1)):
        log.send(request(SYSTEM, marked(f"{shared} {words(30, lane)}")), after_s)

    assert log.causes == [None, None, "no_marker", "no_marker"]
    assert log.diagnoses[-1].miss.lost_tokens == pytest.approx(3000, rel=0.01)


def test_keep_alive_pings_never_come():
    second = request(SYSTEM, user(U1), assistant(A1), user(U2))

    miss = last_miss(request(SYSTEM, user(U1)), second, after_s=900)

    assert (miss.cause, miss.lost_tokens) == ("expired", 2500)
    assert "1-hour" in miss.fix


@pytest.mark.parametrize(
    ("wire", "cause"),
    [("anthropic", None), ("invoke", "out_of_lookback"), ("converse", "out_of_lookback")],
)
def test_a_wide_tool_fan_out(wire, cause):
    miss = last_miss(Chat("a"), Chat("a").use_tools(13, 10), wire=wire)

    assert (miss and miss.cause) == cause


def test_a_prefix_that_other_models_cache_is_too_short_for_haiku():
    log = Log()
    log.wire.cache.min_tokens = 4096

    for _ in range(2):
        body = request([text(words(3300, "rules"))], marked(U1), model="claude-haiku-4-5")
        miss = log.send(body).miss

    assert log.causes == [None, "below_minimum"]
    assert "4,096" in miss.fix


def test_a_batch_does_not_read_an_entry_and_pays_half_for_it():
    log, body = Log(), request([text(SYSTEM, HOUR_MARKER)], user(U1))
    response = log.wire.answer(body, 0, 0)
    log.send(body)
    response["usage"]["service_tier"] = "batch"

    miss = log.send(body, response=response).miss

    assert miss.cause == "unexplained"
    assert miss.lost_usd == pytest.approx(2500 * (6.00 - 0.30) / 2e6)


def test_a_local_cache_restarts_after_a_tool_loop():
    log, chat = Log(), Chat("a").use_tools()
    log.send(chat)

    assert log.send(chat.talk(), cold=True).miss.cause == "unexplained"


def with_marker(block):
    return block | {"cache_control": MARKER}


FROM_CODE = call("a") | {"caller": {"type": "code_execution_20250825", "tool_id": "s"}}
THINKING = {"type": "thinking", "thinking": "Hm.", "signature": "x"}
IMAGE = {"type": "image", "source": {"type": "base64", "data": "AAAA"}}


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (
            request(SYSTEM, marked(U1), marked(U2), marked(U3), user(A1), cache_control=MARKER),
            "A maximum of 4 blocks with cache_control may be provided. Found 5.",
        ),
        (
            request(SYSTEM, user(*(with_marker(result(n, "x")) for n in "abc")), marked(U1)),
            "Found 5.",
        ),
        (
            request([text(SYSTEM, HOUR_MARKER)], user(U1), tools=[with_marker(tools(1)[0])]),
            "system.0.cache_control.ttl: a ttl='1h' cache_control block must not come after",
        ),
        (
            request(SYSTEM, user(IMAGE, text("", MARKER))),
            "messages.0.content.1.text: cache_control cannot be set for empty text blocks",
        ),
        (
            request(SYSTEM, user(U1), assistant(with_marker(THINKING))),
            "messages.1.content.0.thinking.cache_control: Extra inputs are not permitted",
        ),
        (
            request(SYSTEM, user(U1), assistant(FROM_CODE), user(with_marker(result("a", "x")))),
            "messages.2.content.0: cache_control cannot be set on a tool call made from code",
        ),
        (
            {"model": "gpt-5.6-sol", "messages": [marked(U1)]},
            "messages.0.content.0.cache_control: this model does not take cache_control",
        ),
    ],
    ids=["added", "copied", "lifetimes", "empty", "thinking", "code", "fallback"],
)
def test_markers_that_are_refused(body, reason):
    diagnosis = Log().add({"request": body, "status": 400})

    summary = summarize([diagnosis])
    assert reason in diagnosis.rejection
    assert (summary.totals.failed_requests, summary.totals.cost_usd) == (1, 0)
    assert reason in summary.notes[0].text


@pytest.mark.parametrize(("marker", "multiple"), [(MARKER, 1.25), (HOUR_MARKER, 2)])
@pytest.mark.parametrize("wire", ["anthropic", "converse"])
def test_written_tokens_are_charged_once_at_their_own_rate(wire, marker, multiple):
    cost = Log(wire).send(request([text(SYSTEM, marker)], user(U1))).cost

    assert cost.input_usd == pytest.approx((2500 * multiple + 153) * 3 / 1e6)


def test_an_hour_is_told_from_the_markers_where_the_bill_has_no_split():
    usage = {"input_tokens": 0, "cache_creation_input_tokens": 2500}
    body = request([text(SYSTEM, HOUR_MARKER)], user(U1))

    cost = Log().send(body, response={"usage": usage}).cost

    assert cost.input_usd == pytest.approx(2500 * 6 / 1e6)


def test_a_streamed_read_is_charged_as_a_read():
    stream = sse(message_events(uncached=10, read=3000)).decode()

    assert Log().add({"response": stream}).cost.input_usd == pytest.approx((30 + 900) / 1e6)


def test_openai_writes_are_counted_and_cost_a_quarter_more():
    cold = Log("responses").send(request(SYSTEM, user(U1)))

    assert cold.billed.written_tokens == 2650
    assert cold.cost.input_usd / cold.cost.no_cache_input_usd == pytest.approx(1.25, abs=0.001)
