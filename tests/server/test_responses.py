"""The Responses route and the newer request shapes, through OpenAI's SDK, on scripted logits."""

import json
import threading
from functools import partial

import openai
import pytest
from openai.types.responses import ResponseToolSearchCall

from support.server_harness import server
from support.tiny_models import write_tiny_model
from tests.chat.templates import REWRITES_HISTORY
from tests.server.prompts import body, user
from warmfront.server.http import answering, response_store
from warmfront.server.side_stores import SideStores

ORIGIN = "http://localhost:3000"
RULES = "Open the valve before you start the pump. " * 12
CLOCK = {"type": "function", "name": "clock", "parameters": {"type": "object", "properties": {}}}
TOOLS = [
    CLOCK,
    {"type": "custom", "name": "patch", "description": "Edits."},
    {"type": "namespace", "name": "files", "description": "", "tools": [CLOCK | {"name": "list"}]},
    {"type": "web_search"},
]


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    folder = tmp_path_factory.mktemp("responses")
    model = write_tiny_model(folder / "model", template=REWRITES_HISTORY)
    with server(folder / "state", model, min_tokens=64, allow_origins=(ORIGIN,)) as running:
        yield running


@pytest.mark.parametrize("reasoning", [{"effort": "low"}, {"summary": "auto"}])
def test_a_stream_adds_up_to_items_of_every_kind(live, reasoning):
    said = f"<think>Hm.</think>So.{call('clock')}{call('patch', input='a')}{call('files__list')}"
    request = {"model": "any", "input": "Go.", "tools": TOOLS, "reasoning": reasoning}
    with live.saying(said, said):
        whole = live.openai().responses.create(**request)
        events = list(live.openai().responses.create(**request, stream=True))

    done = [event.item for event in events if event.type == "response.output_item.done"]
    assert done == events[-1].response.output
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(getattr(event, "delta", "") for event in events) == "Hm.So.{}a{}"
    for thought, message, clock, patch, listing in (whole.output, done):
        assert (thought.summary or thought.content)[0].text == "Hm."
        assert (message.content[0].text, clock.name, clock.arguments) == ("So.", "clock", "{}")
        assert (patch.type, patch.input) == ("custom_tool_call", "a")
        assert (listing.namespace, listing.name) == ("files", "list")
    assert (whole.status, whole.model) == ("completed", live.service.model_name)


SEARCH = {
    "type": "tool_search",
    "execution": "client",
    "description": "Finds tools.",
    "parameters": {"type": "object", "properties": {"query": {"type": "string"}}},
}


def test_the_model_calls_a_clients_tool_search_and_then_the_tool_that_it_found(live):
    client, searching = live.openai(), call("tool_search", query="time")
    request = {"model": "any", "input": "What time is it?", "tools": [SEARCH]}
    with live.saying(searching, searching, call("clock")):
        whole = client.responses.create(**request)
        with client.responses.stream(**request) as stream:
            events = list(stream)
        found = {"type": "tool_search_output", "call_id": whole.output[0].call_id, "tools": [CLOCK]}
        after = client.responses.create(
            **request | {"input": [found]}, previous_response_id=whole.id
        )

    added, done = (event for event in events if not hasattr(event, "response"))
    assert (added.type, added.item.status) == ("response.output_item.added", "in_progress")
    assert done.type == "response.output_item.done"
    for item in (*whole.output, done.item, *events[-1].response.output):
        ResponseToolSearchCall.model_validate(item.to_dict())
        assert (item.execution, item.status) == ("client", "completed")
        assert (item.arguments, item.model_extra) == ({"query": "time"}, {})
    assert [(item.type, item.name) for item in after.output] == [("function_call", "clock")]


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "tool_search"},
        {"type": "allowed_tools", "mode": "required", "tools": [{"type": "tool_search"}]},
    ],
)
def test_a_tool_search_can_be_forced_unless_it_is_the_hosted_one(live, choice):
    ask = partial(live.openai().responses.create, model="any", input="Go.", max_output_tokens=20)

    assert ask(tools=[CLOCK, SEARCH], tool_choice=choice).output[0].type == "tool_search_call"
    with pytest.raises(openai.BadRequestError, match="tool_choice"):
        ask(tools=[CLOCK, {"type": "tool_search"}], tool_choice=choice)


def test_history_sent_referred_to_or_chained_is_one_prompt_and_is_read(live):
    create = live.openai("history").responses.create
    common = {"model": "any", "instructions": RULES, "tools": TOOLS, "reasoning": {"effort": "low"}}
    with live.saying(f"<think>Hm.</think>{call('clock')}", *["Noon."] * 4):
        first = create(input="Time?", **common)
        result = {
            "type": "function_call_output",
            "call_id": first.output[1].call_id,
            "output": "12",
        }
        references = [{"type": "item_reference", "id": item.id} for item in first.output]
        sent = create(input=[user("Time?"), *first.output, result], store=False, **common)
        referred = create(input=[user("Time?"), *references, result], **common)
        chained = create(input=[result], previous_response_id=first.id, **common)
        third = create(input="Sure?", previous_response_id=chained.id, **common)

    assert sent.usage.input_tokens == referred.usage.input_tokens == chained.usage.input_tokens
    for before, after in ((first, sent), (chained, third)):
        assert after.usage.input_tokens_details.cached_tokens > before.usage.input_tokens - 128
    assert third.usage.input_tokens > chained.usage.input_tokens


def test_items_are_kept_only_if_stored_for_their_workspace_and_for_a_day(live):
    create = live.openai("mine").responses.create
    with live.saying("A.", "B."):
        kept, unstored = (create(model="any", input="Hi", store=each) for each in (True, False))

    def assert_unknown(key, response):
        ask = live.openai(key).responses.create
        with pytest.raises(openai.BadRequestError) as raised:
            ask(model="any", input="So?", previous_response_id=response.id)
        assert raised.value.code == "previous_response_not_found"
        with pytest.raises(openai.NotFoundError):
            ask(model="any", input=[{"id": response.output[0].id}])

    assert_unknown("theirs", kept)
    assert_unknown("mine", unstored)
    live.clock.advance(24 * 3600 + 1)
    assert_unknown("mine", kept)


def test_references_cannot_multiply_a_prompt_past_the_bodys_limit():
    store = response_store.ResponseStore(lambda: 0, 8192, 10**8, 60)
    own = store.expand({"input": "Hi"}, "w").own
    store.keep("w", "resp_1", own, [{"id": "msg_1", "content": "a" * 2**20}])

    with pytest.raises(Exception, match="prompt is too long"):
        store.expand({"input": [{"id": "msg_1"}] * 33}, "w")


def test_a_reply_cut_short_is_incomplete_and_the_route_needs_no_version(live):
    request = {"model": "any", "input": "Hi", "max_output_tokens": 2}
    with live.saying("A long reply."):
        cut = live.http().post("/responses", json=request).json()

    assert (cut["status"], cut["incomplete_details"]) == (
        "incomplete",
        {"reason": "max_output_tokens"},
    )


def test_tokens_are_counted_as_they_are_billed(live):
    responses, request = live.openai().responses, {"model": "any", "input": "Hi", "tools": TOOLS}

    billed = responses.create(**request, max_output_tokens=1).usage.input_tokens

    assert responses.input_tokens.count(**request).input_tokens == billed


def test_a_websocket_handshake_gets_426(live):
    headers = {"connection": "Upgrade", "upgrade": "websocket"}

    assert live.http().get("/v1/responses", headers=headers).status_code == 426
    assert live.http().get("/v1/responses").status_code == 405


@pytest.mark.parametrize(
    "field",
    [
        {"mirostat": 2},
        {"typical_p": 0.5},
        {"best_of": 2},
        {"chat_template_kwargs": {"a": "<|im_end|>"}},
    ],
)
@pytest.mark.parametrize("route", ["messages", "chat/completions", "responses"])
def test_a_field_that_would_change_the_answer_is_refused_by_name(live, route, field):
    request = {"model": "any", "max_tokens": 1, "messages": [user("Hi")], "input": "Hi"}

    refused = live.http().post(f"/v1/{route}", json=request | field)

    assert refused.json()["error"]["message"].startswith(next(iter(field)))


def chat(live, said, **fields):
    with live.saying(said):
        answer = live.http().post("/chat/completions", json={"messages": [user("Go.")], **fields})
    assert answer.status_code == 200, answer.text
    return answer.json()["choices"][0]["message"]


def test_other_servers_fields_are_honoured(live):
    switched = {"chat_template_kwargs": {"enable_thinking": True}, "mirostat": 0}

    assert chat(live, "<think>Hm.</think>A", **switched)["reasoning_content"] == "Hm."
    assert chat(live, "No", json_schema={"const": 7})["content"] == "7"
    assert chat(live, "No", grammar='root ::= "Yes"')["content"] == "Yes"


def test_only_an_assistants_last_message_can_be_continued(live):
    prefilled = [user("Go."), {"role": "assistant", "content": "It"}]
    switches = {"continue_final_message": True, "add_generation_prompt": False}

    assert chat(live, " is.", messages=prefilled, **switches)["content"] == " is."
    refused = live.http().post("/chat/completions", json={"messages": prefilled[:1], **switches})
    assert refused.status_code == 400


def test_allowed_tools_limit_the_call(live):
    tools = [{"type": "function", "function": {"name": name}} for name in ("open", "shut")]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools[1:]}}

    [made] = chat(live, call("open"), tools=tools, tool_choice=choice)["tool_calls"]

    assert made["function"]["name"] == "shut"


@pytest.mark.parametrize("arguments", ['{"valve": "inl', '["inlet"]'])
def test_a_broken_call_or_a_screenshot_in_history_does_not_end_a_conversation(live, arguments):
    made = {"id": "c", "function": {"name": "open", "arguments": arguments}}
    image = {"type": "image_url", "image_url": {"url": "data:,"}}
    history = [user(image), {"role": "assistant", "tool_calls": [made]}]
    history += [{"role": "tool", "tool_call_id": "c", "content": [image]}, user(image)]

    assert chat(live, "Fine.", messages=history)["content"] == "Fine."


def test_newer_shapes_of_the_messages_api_are_answered(live):
    effort = {"role": "system", "output_config": {"effort": "low"}}
    for fields in ({"thinking": {"type": "between_tools"}}, {"messages": [user("Hi"), effort]}):
        assert live.http().post("/v1/messages", json=body(**fields)).status_code == 200


def test_a_stream_is_kept_alive_before_its_prompt_is_done(live, monkeypatch):
    monkeypatch.setattr(answering, "PING_S", 0.01)
    go_on = threading.Event()
    live.service.worker.call(lambda: go_on.wait(60))

    with live.http().stream("POST", "/v1/messages", json=body(stream=True)) as response:
        lines = response.iter_lines()
        first = next(lines)
        go_on.set()
        rest = list(lines)

    assert first == "event: ping"
    assert {"event: message_start", "event: message_stop"} <= set(rest)


def test_an_allowed_origin_may_call_the_api_and_nothing_else(live):
    page = {"origin": ORIGIN, "sec-fetch-site": "cross-site"}
    asking = {
        "access-control-request-method": "POST",
        "access-control-request-headers": "x-api-key",
    }
    http = live.http()

    for answer in (
        http.options("/v1/responses", headers=page | asking),
        http.get("/v1/models", headers=page),
    ):
        assert (answer.status_code, answer.headers["access-control-allow-origin"]) == (200, ORIGIN)
    assert http.get("/metrics", headers=page).status_code == 403
    assert http.get("/v1/models", headers={"origin": ORIGIN + "1"}).status_code == 403


def test_one_workspaces_screenshots_do_not_push_out_anothers_responses():
    sizes = SideStores()
    store, history = response_store.ResponseStore(lambda: 0, 8192, sizes.responses_bytes, 60), []
    store.keep("quiet", "resp_q", store.expand({"input": "Hi"}, "quiet").own, [])
    for turn in range(12):
        history.append(
            {"role": "user", "content": [{"type": "input_image", "image_url": "a" * 2_000_000}]}
        )
        store.keep("agent", f"resp_{turn}", store.expand({"input": history}, "agent").own, [])

    assert (
        store.expand({"previous_response_id": "resp_q"}, "quiet").body["input"][0]["content"]
        == "Hi"
    )
    assert len(store.expand({"previous_response_id": "resp_11"}, "agent").body["input"]) == 12
    with pytest.raises(Exception, match="was not found"):
        store.expand({"previous_response_id": "resp_0"}, "agent")


def test_under_a_strict_cache_a_stored_response_lives_no_longer_than_an_entry(tiny, tmp_path):
    with server(tmp_path, tiny, strict_cache=True) as served:
        ask = partial(
            served.openai().responses.create, model="any", input="Hi", max_output_tokens=1
        )
        second = ask(previous_response_id=ask().id)
        served.clock.advance(301)
        with pytest.raises(openai.BadRequestError, match="was not found"):
            ask(previous_response_id=second.id)


def test_codex_can_offer_tools_and_change_settings_through_items(tiny, tmp_path):
    script = {"type": "custom", "name": "exec", "description": "Run a script."}
    tools = [{"type": "namespace", "name": "functions", "description": "", "tools": [script]}]
    found = {
        "type": "function",
        "name": "lookup",
        "parameters": {"type": "object", "properties": {}},
    }
    question = {"role": "user", "content": "List the files."}
    search = [
        {
            "type": "tool_search_call",
            "call_id": "s1",
            "execution": "client",
            "arguments": {"query": "x"},
        },
        {"type": "tool_search_output", "call_id": "s1", "execution": "client", "tools": [found]},
    ]
    update = {"type": "configuration_update", "reasoning": {"effort": "low"}}
    with server(tmp_path, tiny, min_tokens=64) as served:
        ask = partial(
            served.openai().responses.create,
            model="any",
            max_output_tokens=60,
            tool_choice="required",
        )
        plain = ask(input=[question], tools=tools)
        item = ask(
            input=[
                {"type": "additional_tools", "role": "developer", "tools": tools},
                update,
                question,
            ]
        )
        searched = ask(
            input=[question, *search],
            tools=tools,
            tool_choice={"type": "function", "name": "lookup"},
        )
        swap = {"type": "configuration_update", "tools": {"replace": [found]}}
        swapped = ask(input=[question, swap], tools=tools)

    assert item.usage.input_tokens == plain.usage.input_tokens
    assert (item.output[0].type, item.output[0].name) == ("custom_tool_call", "exec")
    assert searched.output[0].name == swapped.output[0].name == "lookup"
    assert searched.usage.input_tokens_details.cached_tokens > plain.usage.input_tokens - 20
