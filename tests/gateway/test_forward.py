"""Under `run`, a command reaches the same host and path, with the same key, as it does without.

Every host is a stand-in, reached through a forward proxy that was set before `run`.
"""

import json
import os
import subprocess
import sys
from base64 import b64encode

import pytest
from cryptography import x509

from support.gateway_harness import PATIENCE_S, ledger
from support.internet import Internet
from tests.gateway.standins import AWS_KEYS, Bedrock

PRELUDE = """
import json, os, socket, ssl, sys, urllib.request
manual = "Parcels leave at noon. " * 500
ask = dict(model="claude-sonnet-4-6", max_tokens=9, system=manual)
ask["messages"] = [{"role": "user", "content": "Who?"}]

def post(url, context=None):
    request = urllib.request.Request(url, json.dumps(ask).encode(), {"x-api-key": "one"})
    return urllib.request.urlopen(request, context=context).status

def to_proxy(text):
    port = int(os.environ["HTTPS_PROXY"].rpartition(":")[2])
    connection = socket.create_connection(("127.0.0.1", port))
    login = os.environ["HTTPS_PROXY"][7:].partition("@")[0].encode()
    import base64
    field = b"proxy-authorization: Basic " + base64.b64encode(login)
    connection.sendall(text.replace(b"LOGIN", field))
    return connection, connection.recv(9999)
"""


@pytest.fixture
def internet(tmp_path_factory):
    with Internet(tmp_path_factory.mktemp("certificates")) as server:
        yield server


@pytest.fixture
def run(internet, tmp_path):
    def run(script, *flags, **variables):
        environment = {
            "PATH": os.defpath,
            "HOME": str(tmp_path),
            "HTTPS_PROXY": internet.url.replace("://", "://me:secret@"),
            "SSL_CERT_FILE": str(internet.ca_file),
        }
        wrapper = [sys.executable, "-m", "warmfront", "run", "--state-dir", tmp_path, *flags, "--"]
        done = subprocess.run(
            [*wrapper, sys.executable, "-c", PRELUDE + script],
            env=environment | variables,
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=PATIENCE_S,
        )
        assert done.returncode == 0, done.stderr
        return done

    return run


SDKS = """
import anthropic, openai
from google import genai
from langchain_openai import ChatOpenAI
for question in ("Who?", "Why?"):
    ask["messages"][0]["content"] = question
    anthropic.Anthropic(api_key="one").messages.create(**ask)
openai.OpenAI(api_key="two").responses.create(model="gpt-5.6", input="Hi")
with genai.Client(api_key="three") as google:
    google.models.generate_content(model="gemini-2.5-flash", contents="Hi")
chunks = list(ChatOpenAI(model="gpt-4.1", api_key="four").stream("Hi"))
print(any(chunk.usage_metadata for chunk in chunks))
print([name for name in os.environ if "BASE" in name or "ENDPOINT" in name or "SEARCH" in name])
"""


def test_official_sdks_arrive_as_usual_and_are_marked_and_recorded(run, internet, tmp_path):
    done = run(SDKS)

    gemini = "/v1/models/gemini-2.5-flash:generateContent"
    assert internet.calls == [
        *[("api.anthropic.com", "/v1/messages", "one")] * 2,
        ("api.openai.com", "/v1/responses", "two"),
        ("generativelanguage.googleapis.com", gemini, "three"),
        ("api.openai.com", "/v1/chat/completions", "four"),
    ]
    assert done.stdout == "True\n[]\n"
    rows = ledger(tmp_path / "ledger.sqlite")
    assert [row.billed.read_tokens > 2000 for row in rows] == [False, True, False, False, False]
    assert {login for _, login in internet.tunnels} == {f"Basic {b64encode(b'me:secret').decode()}"}


@pytest.mark.parametrize("flags", [[], ["--intercept", "llm.private.example"]])
def test_a_private_endpoint_in_a_dotenv_file_keeps_its_key(run, internet, tmp_path, flags):
    script = """
# As python-dotenv does, which leaves a variable alone if it is set.
os.environ.setdefault("ANTHROPIC_BASE_URL", "https://llm.private.example/claude")
import anthropic
anthropic.Anthropic(api_key="private").messages.create(**ask)
"""
    said = run(script, *flags).stderr

    assert internet.calls == [("llm.private.example", "/claude/v1/messages", "private")]
    assert (b"cache_control" in internet.visits[0].body) == bool(flags)
    assert ("the command connected to llm.private.example" in said) != bool(flags)


@pytest.mark.parametrize("path", ["", "/", "/v1", "/v1/"])
def test_a_base_url_that_was_set_ends_as_it_did(run, internet, path):
    script = 'post(os.environ["ANTHROPIC_BASE_URL"] + "/x/messages")'
    run(script, ANTHROPIC_BASE_URL=f"https://llm.private.example{path}")

    assert internet.calls == [("llm.private.example", f"{path}/x/messages", "one")]
    assert b"cache_control" in internet.visits[0].body


def test_other_hosts_keep_their_own_certificates(run, internet):
    script = """
for host in ("files.example", "api.openai.com"):
    connection, _ = to_proxy(b"CONNECT %s:443 HTTP/1.1\\r\\nLOGIN\\r\\n\\r\\n" % host.encode())
    with ssl.create_default_context().wrap_socket(connection, server_hostname=host) as tls:
        print(tls.getpeercert()["issuer"][0][0][1][:9])
        tls.sendall(b"GET /health HTTP/1.1\\r\\nhost: %s\\r\\n\\r\\n" % host.encode())
        tls.recv(1)
"""
    assert run(script).stdout.splitlines() == ["Test root", "warmfront"]
    assert [visit.target for visit in internet.visits] == ["/health"] * 2


def test_the_authority_is_limited_to_model_hosts_and_leaves_no_key_or_file(run, tmp_path):
    script = """
import pathlib
files = (file for file in pathlib.Path("scratch").rglob("*") if file.is_file())
print(json.dumps({str(file): file.read_text() for file in files}))
"""
    (scratch := tmp_path / "scratch").mkdir()
    (tmp_path / "own.pem").write_text("# my own roots")
    done = run(script, TMPDIR=str(scratch), NODE_EXTRA_CA_CERTS=str(tmp_path / "own.pem"))
    files = {os.path.basename(name): text for name, text in json.loads(done.stdout).items()}

    assert not any("PRIVATE KEY" in text for text in files.values())
    assert files["node_extra_ca_certs.pem"].startswith("# my own roots")
    authority = x509.load_pem_x509_certificate(files["node_extra_ca_certs.pem"].encode())
    limits = authority.extensions.get_extension_for_class(x509.NameConstraints)
    assert limits.critical
    assert {str(name.value) for name in limits.value.permitted_subtrees} == {
        *("api.anthropic.com", "api.openai.com", "openrouter.ai", "0.0.0.0/32"),
        *("generativelanguage.googleapis.com", "aiplatform.googleapis.com"),
    }
    assert list(scratch.iterdir()) == []


def test_only_the_command_may_use_the_port(run, internet):
    script = """
for start in (b"CONNECT files.example:443", b"GET https://files.example/", b"GET /anthropic/v1/x"):
    for login in (b"", b"proxy-authorization: Basic d3Jvbmc=\\r\\n"):
        answer = to_proxy(start + b" HTTP/1.1\\r\\nhost: localhost\\r\\n" + login + b"\\r\\n")[1]
        print(answer.split()[1].decode(), end=" ")
"""
    done = run(script, ANTHROPIC_BASE_URL="https://llm.private.example")

    assert done.stdout.split() == ["407"] * 4 + ["404"] * 2
    assert internet.tunnels == []


def test_a_whole_url_in_place_of_a_tunnel_is_served(run, internet):
    script = """
body = json.dumps(ask).encode()
head = b"POST https://api.anthropic.com/v1/messages HTTP/1.1\\r\\nLOGIN\\r\\nx-api-key: one\\r\\n"
print(to_proxy(head + b"content-length: %d\\r\\n\\r\\n" % len(body) + body)[1].split()[1].decode())
"""
    assert run(script).stdout == "200\n"
    assert internet.calls == [("api.anthropic.com", "/v1/messages", "one")]
    assert internet.visits[0].headers["proxy-authorization"] is None


def test_a_client_with_roots_of_its_own_goes_direct_after_one_failure(run, internet):
    script = f"""
import time
context = ssl.create_default_context(cafile={str(internet.ca_file)!r})
try:
    post("https://api.anthropic.com/v1/messages", context)
except OSError:
    time.sleep(0.5)
    print(post("https://api.anthropic.com/v1/messages", context))
"""
    done = run(script)

    assert done.stdout == "200\n"
    assert b"cache_control" not in internet.visits[0].body
    assert "a client of api.anthropic.com did not accept the certificate" in done.stderr


def test_a_client_that_speaks_only_http2_goes_direct_at_once(run):
    script = """
connection, _ = to_proxy(b"CONNECT api.openai.com:443 HTTP/1.1\\r\\nLOGIN\\r\\n\\r\\n")
context = ssl.create_default_context()
context.set_alpn_protocols(["grpc-exp", "h2"])
print(context.wrap_socket(connection, server_hostname="api.openai.com").getpeercert()["issuer"])
"""
    done = run(script)

    assert "Test root" in done.stdout
    assert "does not use HTTP/1.1, so it went direct" in done.stderr


def test_an_upstream_that_the_command_would_not_trust_gets_nothing(run, internet):
    script = """
try:
    post("https://api.anthropic.com/v1/messages")
except OSError as error:
    print(error)
"""
    done = run(script, SSL_CERT_FILE=os.devnull, SSL_CERT_DIR=os.devnull)

    assert (done.stdout, internet.visits) == ("HTTP Error 502: Bad Gateway\n", [])
    assert "its certificate is not trusted" in done.stderr


@pytest.mark.parametrize("variables", [{}, {"OPENAI_BASE_URL": "https://llm.private.example/v1"}])
def test_realtime_works(run, internet, variables):
    script = """
import openai
with openai.OpenAI(api_key="two").realtime.connect(model="gpt-realtime") as socket:
    socket.send({"type": "response.create"})
    print(socket.recv().type)
"""
    done = run(script, **variables)

    assert done.stdout == "response.create\n"
    [visit] = internet.visits
    assert visit.headers["host"] == ("llm.private.example" if variables else "api.openai.com")
    assert visit.target == "/v1/realtime?model=gpt-realtime"
    assert "passed on unread" in done.stderr


@pytest.mark.parametrize(("agent", "visits"), [("codex_exec/0.177.4", 0), ("OpenAI/Python", 1)])
def test_only_codex_is_turned_from_a_websocket_to_http(run, internet, agent, visits):
    script = f"""
from websockets.sync.client import connect
try:
    connect("wss://api.openai.com/v1/responses", user_agent_header={agent!r})
except Exception as error:
    print(error.response.status_code)
"""
    assert (run(script).stdout, len(internet.visits)) == ("426\n", visits)


def test_a_socks_proxy_is_left_in_place(run):
    done = run("print(os.environ['HTTPS_PROXY'])", HTTPS_PROXY="socks5://127.0.0.1:9")

    assert done.stdout == "socks5://127.0.0.1:9\n"
    assert "a SOCKS proxy is set" in done.stderr


def test_bedrock_is_signed_for_the_region_that_the_client_chose(run, internet, tmp_path):
    keys = f"aws_access_key_id = AKIDPROFILE\naws_secret_access_key = {AWS_KEYS['AKIDPROFILE']}"
    (tmp_path / "config").write_text(f"[profile work]\nregion = us-east-1\n{keys}\n")
    internet.script = Bedrock(region="eu-west-1")
    script = """
import boto3
client = boto3.Session("AKIDCLIENT", "unused").client("bedrock-runtime", "eu-west-1")
messages = [{"role": "user", "content": [{"text": manual}]}]
client.converse(modelId="eu.anthropic.claude-sonnet-4-6", messages=messages)
"""
    aws = {"AWS_CONFIG_FILE": str(tmp_path / "config"), "AWS_EC2_METADATA_DISABLED": "true"}
    run(script, "--aws-profile", "work", **aws)

    [visit] = internet.visits
    assert visit.headers["host"] == "bedrock-runtime.eu-west-1.amazonaws.com"
    assert (visit.signer, b"cachePoint" in visit.body) == ("AKIDPROFILE", True)


MIXED = """
post("https://api.anthropic.com/v1/messages")
try:
    print(post("https://llm.private.example/v1/messages"))
except OSError as error:
    print("403" in str(error))
"""


@pytest.mark.parametrize(
    ("flags", "answer", "reached", "blocked"),
    [
        ((), "True", [], True),
        (("--intercept", "llm.private.example"), "200", [], False),
        (("--allow-host", "llm.private.example"), "200", ["llm.private.example"], False),
    ],
)
def test_offline_no_host_is_reached_unless_it_is_allowed(
    run, internet, flags, answer, reached, blocked
):
    done = run(MIXED, "--offline", *flags)

    assert done.stdout.strip() == answer
    assert [host for host, _, _ in internet.calls] == reached
    assert ("--offline blocked llm.private.example" in done.stderr) == blocked


@pytest.mark.parametrize(
    "variables", [{"NO_PROXY": "*"}, {"HTTPS_PROXY": "", "ALL_PROXY": "socks5://127.0.0.1:9"}]
)
def test_offline_other_proxy_settings_do_not_lead_around_the_block(run, variables):
    # It stops before a request could go direct.
    script = "assert set(urllib.request.getproxies()) == {'https', 'node_use_env'}"

    assert run(script + MIXED, "--offline", **variables).stdout == "True\n"


def test_a_limit_on_waste_names_the_hosts_that_it_did_not_judge(run):
    assert "connected to llm.private.example" in run(MIXED, "--max-lost", "100").stderr
