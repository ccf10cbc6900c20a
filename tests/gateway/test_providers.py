"""The real clients of Bedrock, Gemini and routers, against stand-ins on loopback."""

import json
import os
from contextlib import contextmanager

import boto3
import openai
import pytest
from google import genai

import warmfront
from tests.gateway.harness import ledger, open_door, prose, proxy_process
from tests.gateway.standins import AWS_KEYS, Bedrock, Billing, Gemini
from warmfront.cli import main
from warmfront.gateway import BotocoreHook
from warmfront.ledger import read_savings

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


def bedrock_client(url):
    keys = {"aws_access_key_id": "AKIDCLIENT", "aws_secret_access_key": AWS_KEYS["AKIDCLIENT"]}
    return boto3.Session(**keys).client("bedrock-runtime", "us-east-1", endpoint_url=url)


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


@contextmanager
def gemini(upstream, tmp_path, usd=1.0):
    """Yields the stand-in, and a function that asks it something and returns the tokens read."""
    upstream.script = google = Gemini()
    options = {"gemini_caches_usd_per_day": usd, "clock": lambda: google.now_s}
    with (
        open_door("proxy", upstream.url, tmp_path, **options) as door,
        genai.Client(api_key="dummy", http_options={"base_url": door.url}) as client,
    ):

        def ask(number, wait_s=60):
            google.now_s += wait_s
            answer = client.models.generate_content(
                model="gemini-2.5-flash",
                contents=[{"role": "user", "parts": [{"text": t}]} for t in ("Hi", f"{number}?")],
                config={"system_instruction": MANUAL},
            )
            door.recorded(len(google.prompts))
            if door.pipeline.gemini:
                door.pipeline.gemini.flush()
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
