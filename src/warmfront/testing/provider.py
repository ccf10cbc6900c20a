"""The provider itself: routes, validation, the cache and the bill."""

import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from hashlib import sha256
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

import httpx2

from warmfront.apis.answer import (
    Answer,
    BlockStart,
    BlockStop,
    Delta,
    Finished,
    Started,
    Stop,
    Update,
)
from warmfront.apis.anthropic.prewarm import check_for_a_stateless_server
from warmfront.apis.api import Dialect, Provider, Route
from warmfront.apis.errors import ApiError
from warmfront.apis.exchange import Exchange, make_exchange
from warmfront.apis.fields import object_at
from warmfront.apis.table import APIS, detect_dialect, find_route, model_in, parse_prompt
from warmfront.cache.bill import Bill
from warmfront.cache.effective import as_cached
from warmfront.cache.lookup import Query
from warmfront.cache.names import identity
from warmfront.cache.prompt_cache import PromptCache
from warmfront.cache.rules import RuleBook, Rules
from warmfront.cache.usage import Usage
from warmfront.cache.validation import rejections
from warmfront.diagnosis.change import Change, stamp_change
from warmfront.diagnosis.clock import current_time
from warmfront.diagnosis.request import common_length
from warmfront.diagnosis.texts import common_chars, text_of
from warmfront.gateway.wire import Request, caller_of
from warmfront.prompt.jsontext import decode, encode
from warmfront.prompt.keys import key_root, prefix_keys
from warmfront.prompt.model import Prompt, PromptError, estimate_tokens
from warmfront.testing.loopback import HttpReply, serve

_UNSERVED = "invoke-with-response-stream"
_COMPARED_CALLS = 32
_FRAME_TOKENS = 3
"""Claude bills a few tokens after the last block as plain input."""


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
    stamp: Change | None = None
    """Where its cached prefix holds the current time, if it does."""

    def __repr__(self) -> str:
        return f"Call({self.url!r}, {self.status}, {self.error or self.usage})"


class _Sent(NamedTuple):
    prompt: Prompt
    keys: list[bytes]
    tokens: list[int]
    root: tuple[str, ...]
    start_s: float


class FakeProvider:
    """Anthropic, Bedrock, OpenAI and Gemini on one address, with a cache for each API key.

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
        self._cache = PromptCache()
        self._recent: deque[_Sent] = deque(maxlen=_COMPARED_CALLS)
        self._lock = threading.Lock()

    def client(self) -> httpx2.Client:
        """For an SDK's `http_client`. It opens no socket, whatever the base URL."""
        return httpx2.Client(transport=self.transport, trust_env=False)

    def async_client(self) -> httpx2.AsyncClient:
        return httpx2.AsyncClient(transport=self.transport, trust_env=False)

    def serve(self) -> AbstractContextManager[str]:
        """Listen on a free loopback port while in the `with` block, and give the base URL."""
        return serve(self.answer)

    def answer(self, method: str, url: str, headers: Mapping[str, str], raw: bytes) -> HttpReply:
        """Serve one HTTP request."""
        path = unquote(urlsplit(url).path)
        call = Call(url=url, headers={k.lower(): v for k, v in headers.items()}, raw=raw, body={})
        route = find_route(path.removesuffix("/count_tokens"))
        with self._lock:
            self.calls.append(call)
            try:
                if method != "POST" or not route or not route.answers or path.endswith(_UNSERVED):
                    raise ApiError(404, f"{method} {path} is not served")
                return self._serve(call, path)
            except ApiError as error:
                return _refuse(call, route, error)
            except PromptError as error:
                return _refuse(call, route, ApiError(400, str(error)))

    def _handle(self, request: httpx2.Request) -> httpx2.Response:
        answer = self.answer(request.method, str(request.url), request.headers, request.content)
        stream = httpx2.ByteStream(b"".join(answer.chunks))
        return httpx2.Response(answer.status, headers=answer.headers, stream=stream)

    def _serve(self, call: Call, path: str) -> HttpReply:
        call.body = body = _json_object(call.raw)
        url = call.url.partition("?")[0].removesuffix("/count_tokens")
        exchange = make_exchange(body, url=url, status=200)
        rules = self.rules.rules_for(exchange.provider, exchange.model)
        prompt = as_cached(_checked_prompt(body, url, rules), rules)
        api = APIS[prompt.dialect]
        tokens, total = _sizes(prompt)
        if path.endswith("/count_tokens"):
            return _json_reply(200, {"input_tokens": total})
        headers = [(name.encode(), value.encode()) for name, value in call.headers.items()]
        target = "?" + urlsplit(call.url).query
        key = caller_of(Request("", target, headers, [])).key
        exchange.workspace = sha256(key.encode()).hexdigest()[:16]
        keys = prefix_keys(prompt, key_root(*exchange.scope, identity(exchange.model)))
        now_s = self.clock()
        # A test ends within a minute. In production the time would differ from call to call.
        if spot := current_time(prompt, (now_s, time.time()), (0, time.localtime().tm_gmtoff)):
            call.stamp, salt = stamp_change(prompt, *spot, body), b"%d" % len(self.calls)
            keys[spot[0] :] = [sha256(key + salt).digest() for key in keys[spot[0] :]]
        self._cache.expire(now_s)
        sent = _Sent(
            prompt, keys, tokens, key_root(*exchange.scope, identity(exchange.model)), now_s
        )
        start_tokens = self._longest_start(sent, spot) if rules.step_tokens else 0
        query = Query(prompt, keys, tokens.__getitem__, total, rules)
        done = self._cache.look_up(query, now_s, start_tokens)
        self._cache.commit(done, now_s, now_s + self.answer_delay_s)

        options = object_at(body, "stream_options")
        answer = Answer(
            f"fake_{len(self.calls)}", exchange.model, now_s, bool(options.get("include_usage"))
        )
        events = []
        for update in (Started(done.usage, False), *self._updates(body)):
            answer.add(update)
            events.append(api.stream(answer, update))
        call.usage, call.exchange = answer.usage, exchange
        exchange.file, exchange.line, exchange.bill = "calls", len(self.calls), Bill(answer.usage)
        exchange.start_s, exchange.first_token_s = now_s, now_s + self.answer_delay_s
        if body.get("stream") or "stream" in path.rpartition("/")[2].rpartition(":")[2].lower():
            return HttpReply(200, {"content-type": api.stream_type}, list(filter(None, events)))
        return _json_reply(200, api.whole(answer))

    def _longest_start(self, sent: _Sent, stamp: tuple[int, int] | None) -> int:
        """A provider that matches tokens also reads the start of the first block that differs."""
        longest = 0
        for earlier in self._recent:
            at, blocks = (
                common_length(earlier.keys, sent.keys),
                (earlier.prompt.blocks, sent.prompt.blocks),
            )
            alike = earlier.root == sent.root and earlier.prompt.settings == sent.prompt.settings
            if (
                alike
                and at < min(map(len, blocks))
                and self._cache.is_live(earlier.keys[-1], sent.start_s)
            ):
                old, new = blocks[0][at], blocks[1][at]
                if (old.role, old.kind, new.kind) == (new.role, "text", "text"):
                    chars = common_chars(text_of(old), text := text_of(new))
                    chars = min(chars, stamp[1]) if stamp and stamp[0] == at else chars
                    before = sent.tokens[at] - new.tokens
                    longest = max(longest, before + new.tokens * chars // max(1, len(text)))
        self._recent.append(sent)
        return longest

    def _updates(self, body: dict[str, Any]) -> list[Update]:
        if body.get("max_tokens") == 0 or object_at(body, "prompt_cache_options").get("prewarm"):
            return [Finished(Stop("max_tokens"), 0)]
        end = Finished(Stop("end_turn"), max(1, len(self.reply) // 4))
        return [BlockStart("text"), Delta(self.reply), BlockStop(), end]


def _checked_prompt(body: dict[str, Any], url: str, rules: Rules) -> Prompt:
    prompt = parse_prompt(body, detect_dialect(body, url))
    if not prompt.model and not model_in(url):
        raise PromptError("model: Field required")
    if refused := rejections(prompt, rules):
        raise PromptError(refused[0])
    if prompt.dialect == Dialect.MESSAGES:
        check_for_a_stateless_server(body)
    return prompt


def _sizes(prompt: Prompt) -> tuple[list[int], int]:
    tokens = estimate_tokens(prompt)
    return tokens, (tokens[-1] if tokens else 0) + _FRAME_TOKENS


def _json_object(raw: bytes) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(body := decode(raw), dict):
            return body
    raise PromptError("The request body is not a JSON object")


def _json_reply(status: int, body: dict[str, Any]) -> HttpReply:
    data = encode(body)
    headers = {"content-type": "application/json", "content-length": str(len(data))}
    return HttpReply(status, headers, [data])


def _refuse(call: Call, route: Route | None, error: ApiError) -> HttpReply:
    call.status, call.error = error.status, str(error)
    provider = route.provider if route else Provider.ANTHROPIC
    api = next(each for each in APIS.values() if each.provider is provider)
    reply = _json_reply(error.status, api.error_body(error))
    if provider is Provider.BEDROCK:
        reply.headers["x-amzn-errortype"] = "ValidationException"
    return reply
