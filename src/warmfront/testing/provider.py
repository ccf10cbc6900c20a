"""The provider itself: routes, validation, the cache and the bill."""

import json
import re
import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from hashlib import sha256
from typing import Any
from urllib.parse import unquote, urlsplit

import httpx2

from warmfront.apis.exchange import Exchange, Provider
from warmfront.apis.table import parse_prompt
from warmfront.cache.effective import as_cached
from warmfront.cache.entries import Entries
from warmfront.cache.lookup import find_hit, plan
from warmfront.cache.names import undated
from warmfront.cache.rules import RuleBook, Rules
from warmfront.cache.usage import Usage
from warmfront.cache.validation import prewarm_clash, rejections
from warmfront.prompt.keys import prefix_keys
from warmfront.prompt.model import Dialect, Prompt, PromptError, estimate_tokens
from warmfront.testing import wire
from warmfront.testing.loopback import serve

_FRAME_TOKENS = 3
"""Claude bills a few tokens after the last block as plain input."""
_ROUTES = (
    (re.compile(r".*/messages(/count_tokens)?"), Provider.ANTHROPIC, Dialect.MESSAGES),
    (re.compile(r".*/model/(?P<model>.+)/converse(-stream)?"), Provider.BEDROCK, Dialect.CONVERSE),
    (re.compile(r".*/model/(?P<model>.+)/invoke"), Provider.BEDROCK, Dialect.MESSAGES),
    (re.compile(r".*/chat/completions"), Provider.OPENAI, Dialect.OPENAI_CHAT),
    (re.compile(r".*/responses"), Provider.OPENAI, Dialect.OPENAI_RESPONSES),
)


class Clock:
    """Seconds since the epoch. It stands still until it is moved."""

    def __init__(self, now_s: float = 1_798_675_200.0) -> None:
        self.now_s = now_s

    def __call__(self) -> float:
        return self.now_s

    def advance(self, seconds: float) -> None:
        self.now_s += seconds


@dataclass(kw_only=True, eq=False)
class Call:
    """One request that the provider received."""

    url: str
    headers: Mapping[str, str]
    """With names in lower case."""
    raw: bytes
    body: dict[str, Any]
    status: int = 200
    usage: Usage = Usage()  # noqa: RUF009
    error: str | None = None
    exchange: Exchange | None = None
    """None if it was refused, or only counted tokens."""

    def __repr__(self) -> str:
        return f"Call({self.url!r}, {self.status}, {self.error or self.usage})"


class FakeProvider:
    """Anthropic, Bedrock and OpenAI on one address, with a cache for each API key.

    Token counts are estimates. `reply` is the text of every answer, and an entry can be read
    `answer_delay_s` after its writer started.
    """

    def __init__(
        self,
        *,
        clock: Callable[[], float] | None = None,
        rules: RuleBook | None = None,
        reply: str = "OK",
        answer_delay_s: float = 0.0,
    ) -> None:
        self.clock = clock or Clock()
        self.rules = rules or RuleBook()
        self.reply = reply
        self.answer_delay_s = answer_delay_s
        self.calls: list[Call] = []
        self.transport = httpx2.MockTransport(self._handle)
        """For `httpx2.Client` and `httpx2.AsyncClient` alike."""
        self._entries = Entries()
        self._lock = threading.Lock()

    def client(self) -> httpx2.Client:
        """For an SDK's `http_client`. It opens no socket, whatever the base URL."""
        return httpx2.Client(transport=self.transport, trust_env=False)

    def async_client(self) -> httpx2.AsyncClient:
        return httpx2.AsyncClient(transport=self.transport, trust_env=False)

    def serve(self) -> AbstractContextManager[str]:
        """Listen on a free loopback port while in the `with` block, and give the base URL."""
        return serve(self.answer)

    def answer(self, method: str, url: str, headers: Mapping[str, str], raw: bytes) -> wire.Answer:
        """Serve one HTTP request."""
        path = unquote(urlsplit(url).path)
        call = Call(url=url, headers={k.lower(): v for k, v in headers.items()}, raw=raw, body={})
        with self._lock:
            self.calls.append(call)
            for pattern, provider, dialect in _ROUTES:
                if method == "POST" and (match := pattern.fullmatch(path)):
                    try:
                        return self._serve(call, path, provider, dialect, match.groupdict())
                    except PromptError as error:
                        return _refuse(call, provider, 400, str(error))
        return _refuse(call, Provider.ANTHROPIC, 404, f"{method} {path} is not served")

    def _handle(self, request: httpx2.Request) -> httpx2.Response:
        answer = self.answer(request.method, str(request.url), request.headers, request.content)
        stream = httpx2.ByteStream(b"".join(answer.chunks))
        return httpx2.Response(answer.status, headers=answer.headers, stream=stream)

    def _serve(
        self, call: Call, path: str, provider: Provider, dialect: Dialect, in_url: dict[str, str]
    ) -> wire.Answer:
        call.body = body = _json_object(call.raw)
        prompt = parse_prompt(body, dialect)
        model = in_url.get("model") or prompt.model
        if not model:
            raise PromptError("model: Field required")
        if body.get("thread"):
            # On this code the SDK's tool runner goes on with whole conversations.
            message = "thread: this provider keeps no threads. Send the whole conversation."
            return _refuse(call, provider, 400, message, "thread_unsupported_request")
        rules = self.rules.rules_for(provider, model)
        if refused := rejections(prompt, rules):
            raise PromptError(refused[0])
        warms = dialect is Dialect.MESSAGES and body.get("max_tokens") == 0
        if warms and (clash := prewarm_clash(body)):
            raise PromptError(f"max_tokens: 0 cannot be used with this request's {clash}")
        cached = as_cached(replace(prompt, model=undated(model)), rules)
        if path.endswith("/count_tokens"):
            return wire.json_answer(200, {"input_tokens": _sizes(cached)[1]})
        credential = call.headers.get("x-api-key") or call.headers.get("authorization", "")
        # A signature differs on every request; the access key before it does not.
        workspace = sha256(credential.partition("/")[0].encode()).hexdigest()[:16]
        now_s, text = self.clock(), None if _only_warms(body) else self.reply
        output_tokens = 0 if text is None else max(1, len(text) // 4)
        call.usage = self._bill(cached, workspace, rules, now_s)._replace(
            output_tokens=output_tokens
        )
        call.exchange = Exchange(
            provider=provider,
            model=model,
            file="calls",
            line=len(self.calls),
            start_s=now_s,
            first_token_s=now_s + self.answer_delay_s,
            url=call.url,
            status=200,
            workspace=workspace,
            request=body,
            usage=call.usage,
        )
        streamed = bool(body.get("stream")) or path.endswith("-stream")
        reply = wire.Reply(len(self.calls), model, text, call.usage, int(now_s))
        return wire.answer(dialect, reply, body, streamed=streamed)

    def _bill(self, prompt: Prompt, workspace: str, rules: Rules, now_s: float) -> Usage:
        entries, keys = self._entries, prefix_keys(prompt, workspace=workspace)
        tokens, total = _sizes(prompt)
        if rules.step_tokens and prompt.markers:
            # Such a cache reads any shared prefix, as if every block were marked.
            every = (prompt.markers[-1]._replace(block=block) for block in range(len(keys)))
            prompt = replace(prompt, markers=tuple(every))
        entries.expire(now_s)
        hit = find_hit(prompt, keys, lambda key: entries.is_live(key, now_s), rules)
        done = plan(prompt, keys, hit, tokens.__getitem__, total, rules)
        entries.commit(done, now_s, now_s + self.answer_delay_s)
        if not rules.step_tokens:
            return done.usage
        read_tokens = done.usage.read_tokens // rules.step_tokens * rules.step_tokens
        return Usage(total - read_tokens, read_tokens)


def _sizes(prompt: Prompt) -> tuple[list[int], int]:
    tokens = estimate_tokens(prompt)
    return tokens, (tokens[-1] if tokens else 0) + _FRAME_TOKENS


def _json_object(raw: bytes) -> dict[str, Any]:
    try:
        body = json.loads(raw)
    except (ValueError, RecursionError):
        body = None
    if not isinstance(body, dict):
        raise PromptError("The request body is not a JSON object")
    return body


def _only_warms(body: dict[str, Any]) -> bool:
    options = body.get("prompt_cache_options")
    return body.get("max_tokens") == 0 or (
        isinstance(options, dict) and bool(options.get("prewarm"))
    )


def _refuse(
    call: Call, provider: Provider, status: int, message: str, code: str = ""
) -> wire.Answer:
    call.status, call.error = status, message
    return wire.error(provider, status, message, code)
