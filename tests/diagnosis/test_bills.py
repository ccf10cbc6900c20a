"""Prices and causes that rest on what else a response or a URL says."""

import pytest

from tests.logs.samples import HANDBOOK, MARKER, MODEL, at, message_events, request, response, write
from warmfront import analyze

M = 100_000
"""Tokens that cost a tenth of the price of a million."""
GOOGLE = "https://aiplatform.googleapis.com/v1/projects/p/locations"
CACHES = "https://gemini.invalid/v1beta/cachedContents"
HEADER = "x-anthropic-billing-header: cc_version=2; cch={};"


@pytest.fixture
def report(tmp_path):
    def report(*records):
        timed = [{"time": at(10 * n)} | record for n, record in enumerate(records)]
        return analyze(write(tmp_path / "log", timed))

    return report


def chat(model, url=None, *, time="2026-11-10T12:00:00Z", usage=(), **fields):
    usage = {"prompt_tokens": M, "completion_tokens": 0} | dict(usage)
    return {"time": time, "url": url, "response": {"model": model, "usage": usage, **fields}}


def claude(model=MODEL, url=None, usage=(), **fields):
    reply = response(M, output=0, model=model) | fields
    return {"url": url, "response": reply | {"usage": reply["usage"] | dict(usage)}}


def call(kind, model, output=0):
    return {"type": kind, "model": model, "input_tokens": M, "output_tokens": output}


def gemini(**usage):
    model = "gemini-2.5-flash"
    return {"response": {"modelVersion": model, "usageMetadata": {"promptTokenCount": M, **usage}}}


def causes(report):
    return [each.miss and (each.miss.cause, each.miss.path) for each in report.diagnoses]


@pytest.mark.parametrize(
    ("record", "per_million"),
    [
        (chat("grok-4.3"), 1.25),
        (chat("glm-5.1"), 1.40),
        (chat("deepseek-v4-pro"), 0.66),
        (chat("deepseek-v4-pro", time="2026-11-10T09:59:00Z"), 1.32),
        (chat("anthropic/claude-4.5-haiku-20251001", "https://openrouter.ai/api/v1"), 1),
        (chat("anthropic/claude-opus-4.8-fast"), 10),
        (chat("gpt-5.5", time="2026-06-01", service_tier="priority"), 12.5),
        (chat("gpt-5.5", time="2026-06-01", service_tier="flex"), 2.5),
        (chat("gpt-audio", usage={"prompt_tokens_details": {"audio_tokens": M // 2}}), 17.25),
        (chat("us.amazon.nova-pro-v1:0", serviceTier={"type": "flex"}), 0.4),
        (gemini(trafficType="ON_DEMAND_FLEX"), 0.15),
        (gemini(promptTokensDetails=[{"modality": "AUDIO", "tokenCount": M}]), 1),
        (claude(url=f"{GOOGLE}/us-east5/publishers/anthropic/models/{MODEL}:rawPredict"), 3.3),
        (claude(url=f"{GOOGLE}/global/publishers/anthropic/models/{MODEL}:rawPredict"), 3),
        (claude("claude-sonnet-4@20250514", f"{GOOGLE}/eu/publishers/anthropic/models/x"), 3),
        (claude(stop_reason="refusal"), 0),
        (claude(stop_reason="refusal", stop_details={"category": "bio"}), 3),
        (
            claude(
                usage={
                    "iterations": [call("message", None), call("advisor_message", "claude-opus-5")]
                }
            ),
            8,
        ),
        (
            claude(
                usage={
                    "iterations": [
                        call("message", "claude-opus-5"),
                        call("fallback_message", MODEL),
                    ]
                }
            ),
            3,
        ),
    ],
)
def test_the_price_of_input(report, record, per_million):
    assert report(record).summary.totals.cost_usd == pytest.approx(per_million / 10)


@pytest.mark.parametrize(
    ("usage", "expected"),
    [
        ({"cached_tokens": 7}, (M - 7, 7, 0, 0, 0)),
        ({"prompt_tokens_details": {"cache_creation_input_tokens": 7}}, (M - 7, 0, 7, 0, 0)),
        (
            {"completion_tokens_details": {"reasoning_tokens": 7}, "total_tokens": M + 7},
            (M, 0, 0, 0, 7),
        ),
    ],
)
def test_other_makers_counts(report, usage, expected):
    assert report(chat("kimi", usage=usage)).diagnoses[0].billed == expected


def test_a_stream_with_its_usage_in_the_choice(report):
    chunk = {"choices": [{"finish_reason": "stop", "usage": {"prompt_tokens": 7}}]}

    assert report({"response": [chunk]}).diagnoses[0].billed.uncached_tokens == 7


@pytest.mark.parametrize(("read", "expected"), [(900, (0, 900, 0)), (0, (5, 0, 800))])
def test_a_delta_restates_the_prompt_unless_it_is_all_zeros(report, read, expected):
    events = message_events(written=800)
    events[3]["usage"] = response(0, 0, read)["usage"]

    assert report({"response": events}).diagnoses[0].billed[:3] == expected


def turn(read, written, **fields):
    return {"conversation": "c", "response": response(3, written, read) | fields}


def test_a_frozen_read_is_a_miss_once_it_goes_on(report):
    turns = [turn(0, 9000), *(turn(9000, written) for written in (2000, 3000, 4000))]

    assert report(*turns[:3]).summary.totals.lost_tokens == 0
    assert report(*turns).summary.totals.lost_tokens == 2000 + 3000


def test_the_providers_own_reason_is_used(report):
    claudes = {"cache_miss_reason": {"type": "system_changed", "cache_missed_input_tokens": 9000}}
    openais = {"reason": "verbosity_changed", "cache_missed_tokens": 9100}
    turns = turn(0, 9100, diagnostics=claudes), turn(0, 9200, prompt_cache_diagnostics=openais)

    assert causes(report(turn(0, 9000), *turns))[1:] == [
        ("system_changed", None),
        ("settings_changed", "text.verbosity"),
    ]


def test_two_snapshots_are_two_models(report):
    turns = (turn(0, 9000, model=f"claude-3-5-sonnet-{date}") for date in (20240620, 20241022))

    assert causes(report(*turns))[1] == ("model_changed", "model")


@pytest.mark.parametrize(
    ("model", "cause"), [(MODEL, None), ("glm-5.1", ("system_changed", "system.0.text"))]
)
def test_the_billing_header_is_prompt_text_to_other_makers(report, model, cause):
    def line(n):
        body = request(model=model)
        body["system"].insert(0, {"type": "text", "text": HEADER.format(n)})
        return {"request": body}

    assert causes(report(line(1), line(2)))[1] == cause


@pytest.mark.parametrize(("billed", "dropped"), [(12, True), (2900, False)])
def test_a_system_prompt_joined_to_the_header_is_dropped(report, billed, dropped):
    body = request() | {"system": f"{HEADER}\n{HANDBOOK}"}
    notes = report({"request": body, "response": response(billed)}).summary.notes

    assert [note.kind for note in notes] == ["system_prompt_dropped"] * dropped


@pytest.mark.parametrize(("tools", "cause"), [([], "tools_changed"), ([{"name": "a"}], None)])
def test_only_a_first_tool_added_in_a_message_changes_the_start(report, tools, cause):
    first = request() | {"tools": tools, "cache_control": MARKER}
    added = {"role": "system", "content": [{"type": "tool_addition", "tool": {"name": "b"}}]}
    reply = {"role": "assistant", "content": "Hello to you."}
    second = first | {"messages": [*first["messages"], reply, *first["messages"], added]}
    miss = report({"request": first}, {"request": second}).diagnoses[1].miss

    assert (miss and miss.cause) == cause


def test_tools_at_the_head_of_the_input_are_tools(report):
    def line(*names):
        tools = {"type": "additional_tools", "tools": [{"name": name} for name in names]}
        items = [tools, {"role": "user", "content": HANDBOOK}]
        return {"request": {"model": "gpt-5.6", "input": items}}

    assert causes(report(line("a"), line("a", "b")))[1] == ("tools_changed", "input.0.tools.1")


def test_reasoning_that_is_not_sent_back_changes_the_messages(report):
    def line(*later, **thought):
        said = {"role": "assistant", "tool_calls": [{"id": "1"}], **thought}
        result = {"role": "tool", "tool_call_id": "1", "content": HANDBOOK}
        messages = [{"role": "system", "content": HANDBOOK}, said, result, *later]
        return {"request": {"model": "deepseek-v4-pro", "messages": messages}}

    lines = line(reasoning_content="Hm."), line({"role": "assistant", "content": "Done."})

    assert causes(report(*lines))[1] == ("messages_changed", "messages.1.tool_calls.0")


@pytest.mark.parametrize(
    ("changes", "hours"),
    [
        ([(1800, "PATCH", {"ttl": "7200s"})], 2.5),
        ([(1800, "PATCH", {"expireTime": at(2700)})], 0.75),
        ([(1800, "PATCH", {"ttl": "7200s"}), (5400, "DELETE", None)], 1.5),
        ([(9000, "DELETE", None)], 1),
    ],
)
def test_storage_follows_a_caches_extensions_and_its_deletion(report, changes, hours):
    made = {"name": "cachedContents/a", "usageMetadata": {"totalTokenCount": M}}
    body = {"model": "models/gemini-2.5-flash", "contents": "A book."}
    later = [
        {
            "time": at(s),
            "method": method,
            "url": f"{CACHES}/a",
            "request": sent,
            "response": sent and made,
        }
        for s, method, sent in changes
    ]
    found = report({"url": CACHES, "request": body, "response": made}, *later)

    assert found.summary.totals.cost_usd == pytest.approx((0.30 + hours * 1.00) / 10)
    assert (found.summary.totals.written_tokens, found.problems) == (M, [])
