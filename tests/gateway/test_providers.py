"""The real clients of Bedrock, Gemini and routers, against stand-ins on loopback."""

import json
import os
import socket
from contextlib import contextmanager

import boto3
import openai
import pytest
from google import genai

import warmfront
from support.gateway_harness import ledger, open_gateway, prose, proxy_process
from tests.gateway.standins import AWS_KEYS, Bedrock, Billing, Gemini
from warmfront.cli import main
from warmfront.gateway import BotocoreHook
from warmfront.gateway.upstream import target_of
from warmfront.ledger import read_savings
from warmfront.testing import Clock

CLAUDE = "us.anthropic.claude-sonnet-4-5-20250929-v1:0"
MANUAL = prose("manual")


@pytest.fixture(autouse=True)
def _own_home(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "GEMINI_"))]:
        monkeypatch.delenv(name)
    keys = f"aws_access_key_id = AKIDPROFILE\naws_secret_access_key = {AWS_KEYS['AKIDPROFILE']}"
    (tmp_path / "config").write_text(f"[profile work]\nregion = us-east-1\n{keys}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "none"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


def bedrock_client(url, region="us-east-1"):
    keys = {"aws_access_key_id": "AKIDCLIENT", "aws_secret_access_key": AWS_KEYS["AKIDCLIENT"]}
    return boto3.Session(**keys).client("bedrock-runtime", region, endpoint_url=url)


def bedrock_reads(client):
    """The tokens read by each of four calls that share a system text."""

    def asked(question):
        messages = [{"role": "user", "content": [{"text": question}]}]
        return {"modelId": CLAUDE, "system": [{"text": MANUAL}], "messages": messages}

    usages = [client.converse(**asked(question))["usage"] for question in ("Who?", "Why?")]
    usages.append(list(client.converse_stream(**asked("How?"))["stream"])[-1]["metadata"]["usage"])
    body = {"anthropic_version": "bedrock-2023-05-31", "system": MANUAL, "max_tokens": 9}
    body["messages"] = [{"role": "user", "content": "When?"}]
    for _ in range(2):
        answer = json.load(client.invoke_model(modelId=CLAUDE, body=json.dumps(body))["body"])
    return [u["cacheReadInputTokens"] for u in usages] + [
        answer["usage"]["cache_read_input_tokens"]
    ]


def test_the_hook_marks_before_boto3_signs(upstream, tmp_path):
    upstream.script, client = Bedrock(), bedrock_client(upstream.url)
    with BotocoreHook(client, state_dir=tmp_path):
        reads = bedrock_reads(client)

    assert [read > 1000 for read in reads] == [False, True, True, True]
    assert {visit.signer for visit in upstream.visits} == {"AKIDCLIENT"}
    assert [row.usage.read_tokens for row in ledger(tmp_path / "ledger.sqlite")][:3] == reads[:3]
    assert bedrock_reads(client) == [0] * 4


def test_the_hook_has_the_original_signed_if_markers_are_refused(upstream, tmp_path):
    upstream.script, client = Bedrock(), bedrock_client(upstream.url)
    upstream.script.refuses_markers = True
    with BotocoreHook(client, state_dir=tmp_path):
        assert bedrock_reads(client) == [0] * 4

    assert [b"cache" in visit.body for visit in upstream.visits] == [True] + [False] * 5


def test_the_proxy_signs_with_a_profile(upstream, tmp_path):
    upstream.script = Bedrock()
    with proxy_process(upstream.url, tmp_path, "--aws-profile", "work") as process:
        reads = bedrock_reads(bedrock_client(process.url))

    assert [read > 1000 for read in reads] == [False, True, True, True]
    assert {visit.signer for visit in upstream.visits} == {"AKIDPROFILE"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["bedrock", "--aws-profile", "work", "--host", "0.0.0.0"], "must be loopback"),
        (["bedrock", "--aws-profile", "nobody"], "could not be found"),
        (["openai", "--aws-profile", "work"], "for Bedrock alone"),
    ],
)
def test_signing_is_refused_where_it_would_be_unsafe_or_fail(capsys, flags, message):
    assert main(["proxy", *flags]) == 2
    assert message in capsys.readouterr().err


def test_claude_behind_a_router_is_marked(upstream, proxy):
    upstream.script = router = Billing()
    with openai.OpenAI(base_url=f"{proxy.url}/v1", api_key="dummy") as client:
        for question in ("Who?", "Why?"):
            messages = [
                {"role": "system", "content": MANUAL},
                {"role": "user", "content": question},
            ]
            chat = client.chat.completions.create(
                model="anthropic/claude-sonnet-4.6", messages=messages
            )

    assert chat.usage.prompt_tokens_details.cached_tokens == len(MANUAL) // 4
    assert router.bodies[-1]["messages"][0]["content"][0]["cache_control"] == {"type": "ephemeral"}
    assert "cache_control" not in router.bodies[-1]


def test_the_proxy_signs_for_the_clients_region(upstream, tmp_path):
    upstream.script = Bedrock("eu-west-1")
    with proxy_process(upstream.url, tmp_path, "--aws-profile", "work") as process:
        assert bedrock_reads(bedrock_client(process.url, "eu-west-1"))[-1] > 1000


def test_a_clients_region_moves_the_named_service_and_not_a_url(monkeypatch):
    monkeypatch.setenv("AWS_REGION", "us-east-1")
    named = target_of("bedrock")

    assert named.in_region("eu-west-1").url.host == "bedrock-runtime.eu-west-1.amazonaws.com"
    assert target_of(str(named.url)).in_region("eu-west-1") is None


def test_a_client_that_speaks_http2_is_told_what_to_set(proxy, caplog):
    with socket.create_connection(("127.0.0.1", int(proxy.url.rpartition(":")[2]))) as client:
        client.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        assert client.recv(99).startswith(b"HTTP/1.1 400")

    assert "requestHandler: new NodeHttpHandler()" in caplog.text


MARK, POINT = (
    {"cache_control": {"type": "ephemeral"}},
    {"prompt_cache_breakpoint": {"mode": "explicit"}},
)


@pytest.mark.parametrize(
    ("base", "result"),
    [
        ("/v1", {"content": "Noon.", **MARK}),
        ("/api/v1", {"content": [{"type": "text", "text": "Noon.", **MARK}]}),
    ],
    ids=["LiteLLM", "OpenRouter"],
)
def test_a_tool_result_is_marked_where_its_router_reads_it(upstream, proxy, base, result):
    call = {"id": "c", "type": "function", "function": {"name": "time", "arguments": "{}"}}
    answer = {"role": "tool", "tool_call_id": "c"}
    messages = [{"role": "user", "content": MANUAL}, {"role": "assistant", "tool_calls": [call]}]
    body = {"model": "claude-sonnet-4-6", "messages": [*messages, answer | {"content": "Noon."}]}
    proxy.post(body, f"{base}/chat/completions")

    assert json.loads(upstream.visits[0].body)["messages"][-1] == answer | result
    assert proxy.recorded(1)[0].markers == 2


@pytest.mark.parametrize(
    ("base", "model", "on_text", "on_output", "on_item"),
    [
        ("/v1", "claude-sonnet-4-6", MARK, None, MARK),
        ("/api/v1", "anthropic/claude-sonnet-4.6", POINT, POINT, {}),
        ("/v1", "anthropic/claude-sonnet-4.6", POINT | MARK, POINT, MARK),
    ],
    ids=["LiteLLM", "OpenRouter", "either"],
)
def test_responses_get_the_marker_that_their_router_passes_on(
    upstream, proxy, base, model, on_text, on_output, on_item
):
    call = {"type": "function_call", "call_id": "c", "name": "time", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "c", "output": "Noon."}
    items = [{"role": "system", "content": MANUAL}, call, result]
    proxy.post({"model": model, "input": items}, f"{base}/responses")

    system, _, sent = json.loads(upstream.visits[0].body)["input"]
    output = [{"type": "input_text", "text": "Noon.", **on_output}] if on_output else "Noon."
    assert system["content"] == [{"type": "input_text", "text": MANUAL, **on_text}]
    assert sent == result | {"output": output} | on_item
    assert proxy.recorded(1)[0].markers == 2


def test_a_models_file_can_have_another_model_marked_through_a_router(upstream, tmp_path):
    rules = "takes_markers = true\nautomatic = false\nstep_tokens = 0\nshort_ttl_s = 300"
    (tmp_path / "models.toml").write_text(f'[rules."qwen/qwen3-coder-plus"]\n{rules}\n')
    body = {"model": "qwen/qwen3-coder-plus", "messages": [{"role": "user", "content": MANUAL}]}
    with open_gateway(
        "sync", upstream.url, tmp_path, models_file=tmp_path / "models.toml"
    ) as gateway:
        gateway.post(body, "/api/v1/chat/completions")

    assert b"cache_control" in upstream.visits[0].body


@pytest.mark.parametrize(
    ("usd", "wait_s", "reads", "marked"),
    [
        (1, 20, True, [False] * 2 + [True] * 6),
        (1, 20, False, [False] * 2 + [True] * 3 + [False] * 3),
        (1, 400, True, [False] * 8),
        (0.0001, 20, True, [False] * 8),
        (0, 20, True, [False] * 8),
    ],
    ids=["read", "never read", "too seldom", "over the cap", "not asked"],
)
def test_gemini_through_openrouter_is_marked_once_it_repeats_unread(
    upstream, tmp_path, usd, wait_s, reads, marked
):
    clock, model = Clock(), "google/gemini-3.1-pro-preview"

    def script(visit):
        warm = reads and sum(b"cache_control" in each.body for each in upstream.visits) > 1
        usage = {"prompt_tokens": 5000, "prompt_tokens_details": {"cached_tokens": 4900 * warm}}
        visit.answer(200, json.dumps({"model": model, "choices": [], "usage": usage}))

    upstream.script = script
    options = {"gemini_caches_usd_per_day": usd, "clock": clock}
    with open_gateway("proxy", upstream.url, tmp_path, **options) as gateway:
        for number in range(8):
            turns = [
                {"role": "system", "content": MANUAL},
                {"role": "user", "content": f"{number}?"},
            ]
            gateway.post({"model": model, "messages": turns}, "/api/v1/chat/completions")
            gateway.recorded(number + 1)
            clock.advance(wait_s)

    sent = [json.loads(visit.body)["messages"] for visit in upstream.visits]
    assert [turns[0]["content"] != MANUAL for turns in sent] == marked
    assert all(isinstance(turns[1]["content"], str) for turns in sent)


@contextmanager
def gemini(upstream, tmp_path, usd=1.0):
    """Yields the stand-in, and a function that asks it something and returns the tokens read."""
    upstream.script = google = Gemini()
    options = {"gemini_caches_usd_per_day": usd, "clock": lambda: google.now_s}
    with (
        open_gateway("proxy", upstream.url, tmp_path, **options) as gateway,
        genai.Client(api_key="dummy", http_options={"base_url": gateway.url}) as client,
    ):

        def ask(number, wait_s=60, history=({"role": "user", "parts": [{"text": "Hi"}]},)):
            google.now_s += wait_s
            answer = client.models.generate_content(
                model="gemini-2.5-flash",
                contents=[*history, {"role": "user", "parts": [{"text": f"{number}?"}]}],
                config={"system_instruction": MANUAL},
            )
            gateway.recorded(len(google.prompts))
            if gateway.pipeline.gemini:
                gateway.pipeline.gemini.flush()
            return answer.usage_metadata.cached_content_token_count

        yield google, ask


def test_a_gemini_cache_is_made_used_extended_and_deleted(upstream, tmp_path):
    with gemini(upstream, tmp_path) as (google, ask):
        reads = [ask(number) for number in range(16)]

    assert reads == [0] * 3 + [len(MANUAL) // 4] * 13
    assert len({json.dumps(prompt["systemInstruction"]) for prompt in google.prompts}) == 1
    assert [len(prompt["contents"]) for prompt in google.prompts] == [2] * 16
    assert {visit.command for visit in upstream.visits} == {"POST", "PATCH", "DELETE"}
    assert google.caches == {}
    savings, plain_usd = read_savings(tmp_path), 16 * (len(MANUAL) // 4) * google.INPUT_USD
    assert savings.paid_usd == pytest.approx(google.input_usd + google.upkeep_usd)
    assert savings.paid_usd < 0.5 * savings.direct_usd == pytest.approx(0.5 * plain_usd, rel=0.01)
    # The report takes a deletion to end the charge, five minutes early at most.
    reported_usd = warmfront.analyze(tmp_path).to_json()["totals"]["input_cost_usd"]
    assert 0 <= savings.paid_usd - reported_usd < 301 * reads[-1] * google.STORAGE_USD_S


@pytest.mark.parametrize("with_a_call", [False, True], ids=["examples", "agent"])
def test_a_gemini_cache_ends_on_a_plain_user_turn(upstream, tmp_path, with_a_call):
    history = [{"role": role, "parts": [{"text": role}]} for role in ("user", "model") * 2]
    if with_a_call:
        history[-1]["parts"] = [{"functionCall": {"name": "time", "args": {}}}]
        history.append({"role": "user", "parts": [{"functionResponse": {"name": "time"}}]})
    with gemini(upstream, tmp_path) as (google, ask):
        reads = [ask(number, history=history) for number in range(6)]
        [cache] = google.caches.values()

    assert (reads[-1] > 2000, cache["body"]["contents"]) == (True, history[:3])
    assert {len(prompt["contents"]) for prompt in google.prompts} == {len(history) + 1}


def test_a_clients_own_extension_and_deletion_are_recorded(upstream, proxy):
    upstream.script = google = Gemini()
    with genai.Client(api_key="dummy", http_options={"base_url": proxy.url}) as client:
        config = {"system_instruction": MANUAL, "ttl": "3600s"}
        name = client.caches.create(model="gemini-2.5-flash", config=config).name
        client.caches.update(name=name, config={"ttl": "7200s"})
        client.caches.delete(name=name)

    hour_usd = len(MANUAL) // 4 * 3600 * google.STORAGE_USD_S
    assert [row.cost.input_usd for row in proxy.recorded(3)[1:]] == pytest.approx(
        [hour_usd, -2 * hour_usd], rel=0.02
    )


@pytest.mark.parametrize(
    ("usd", "wait_s", "implicit_tokens"),
    [(0, 60, 0), (0.001, 60, 0), (1, 1800, 0), (1, 60, len(MANUAL) // 4)],
    ids=["not asked", "over the cap", "storage would not pay", "cached for free"],
)
def test_no_gemini_cache_is_made(upstream, tmp_path, usd, wait_s, implicit_tokens):
    with gemini(upstream, tmp_path, usd) as (google, ask):
        google.implicit_tokens = implicit_tokens
        for number in range(8):
            ask(number, wait_s)

    assert (google.upkeep_usd, len(upstream.visits)) == (0, 8)


def test_a_gemini_cache_that_is_gone_costs_no_request(upstream, tmp_path):
    with gemini(upstream, tmp_path) as (google, ask):
        assert [ask(number) for number in range(4)][-1] > 0
        google.caches.clear()

        assert [ask(number) for number in (4, 5)] == [0, 0]
    assert sum(b"cachedContents/" in visit.body for visit in upstream.visits) == 2
