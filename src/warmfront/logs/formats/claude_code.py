"""Claude Code's transcripts, which hold each response's usage and no request.

A message is written a block a line, with tool results in between, and only its last line has
the final output count. Lines link to their parent, so a rewind shows as a fork.

Its `stream-json` output has the same lines, and ends each run with sums by model. Side calls
appear only there.
"""

from collections.abc import Iterable
from operator import add
from typing import NamedTuple

import msgspec

from warmfront.apis.api import Provider
from warmfront.apis.exchange import Exchange, make_exchange
from warmfront.apis.fields import object_at, text_at, token_count
from warmfront.apis.reader import Response, read_response
from warmfront.cache.bill import Bill
from warmfront.cache.names import identity
from warmfront.cache.usage import Usage
from warmfront.diagnosis.results import Unjudged
from warmfront.logs.formats.base import Branches, LogFormat, Origin, billed_exchange, only
from warmfront.logs.values import parse_json, parse_time_s
from warmfront.prompt.jsontext import Fields

_OWN_FIELDS = ("sessionId", "session_id", "uuid", "leafUuid", "messageId")
_SUMMED = ("inputTokens", "cacheReadInputTokens", "cacheCreationInputTokens", "outputTokens")
_INPUTS = ("user", "attachment", "system")


class _TranscriptPlace(NamedTuple):
    """Where a line stands in its conversation."""

    thread: str
    follows: int
    """The first line of the response that it follows."""
    input_s: float | None
    """When the latest input since that response was written: the next request starts then."""


class Transcript(LogFormat):
    name = "a Claude Code transcript"
    skim = only(
        "type subtype timestamp cwd uuid parentUuid sessionId session_id agentId isSidechain "
        "parent_tool_use_id requestId leafUuid messageId payload request response modelUsage",
        message=only("id model usage stop_reason stop_details diagnostics", content=msgspec.Raw),
    )

    def __init__(self, origin: Origin) -> None:
        super().__init__(origin)
        self._exchanges: list[Exchange] = []
        self._messages: dict[object, Exchange] = {}
        self._last_message: object = None
        self._last_exchange: Exchange | None = None
        self._places: dict[str, _TranscriptPlace] = {}
        self._latest: dict[str, _TranscriptPlace] = {}
        self._projects: dict[str, str] = {}
        self._branches = Branches()
        self._last_result = 0
        self._run: dict[str, list[Exchange]] = {}
        """By model, what the present run's sums cover."""

    def recognises(self, record: Fields) -> bool:
        """Each release adds kinds of line, so within a transcript any kind is taken."""
        return isinstance(record.get("type"), str) and (
            (bool(self._latest) and "payload" not in record and "request" not in record)
            or record["type"] in ("assistant", "user", "summary")
            or any(name in record for name in _OWN_FIELDS)
        )

    def read(self, record: Fields, line: int) -> Iterable[Exchange]:
        agent, kind = _agent(record), record["type"]
        place = self._parent(record, agent)
        if kind == "assistant":
            place = self._add_response(record, line, agent, place)
        elif kind == "result":
            self._add_sums(object_at(record, "modelUsage"), line, agent)
        elif kind in _INPUTS and (time_s := parse_time_s(record.get("timestamp"))) is not None:
            place = _TranscriptPlace(place.thread, place.follows, max(time_s, place.input_s or 0))
        self._latest[agent] = place
        if uuid := text_at(record, "uuid"):
            self._places[uuid] = place
        return ()

    def finish(self) -> Iterable[Exchange]:
        return self._exchanges

    def _parent(self, record: Fields, agent: str) -> _TranscriptPlace:
        # Old releases wrote all subagents into the main file, with no id.
        starts_subagent = agent.endswith("/subagent") and not record.get("parentUuid")
        if starts_subagent or record.get("subtype") == "compact_boundary":
            return _TranscriptPlace(self._branches.start(agent), 0, None)
        known = self._places.get(text_at(record, "parentUuid")) or self._latest.get(agent)
        return known or _TranscriptPlace(self._branches.start(agent), 0, None)

    def _add_response(
        self, record: Fields, line: int, agent: str, place: _TranscriptPlace
    ) -> _TranscriptPlace:
        message, request_id = object_at(record, "message"), text_at(record, "requestId")
        usage, content = object_at(message, "usage"), message.pop("content", None)
        said, exchange = (agent, request_id, message), self._last_exchange
        if exchange and said == self._last_message and message.get("id") and not place.input_s:
            return _TranscriptPlace(exchange.conversation or "", exchange.line, None)
        if isinstance(calls := usage.get("iterations"), list) and len(calls) > 1:
            # Only a fallback's block says whether the declined attempt was billed.
            content = parse_json(bytes(content)) if isinstance(content, msgspec.Raw) else content
            message["content"] = content
        reply = read_response(message)
        # The client writes errors and interruptions as messages that no API sent.
        if reply.model == "<synthetic>" or (reply.usage and not any(reply.usage)):
            return place
        if reply.usage is None:
            if "usage" in message:
                self.origin.on_problem(
                    line, "an answer whose usage has no counts, so it is left out"
                )
            return place
        key = reply.id or request_id or line, request_id
        # A gateway may give every answer one id. After new input, other counts are another answer.
        by_counts = key if request_id else (key, reply.usage[:4])
        exchange = self._messages.get(by_counts)
        if exchange is None and place.input_s is None:
            exchange = self._messages.get(key)
            exchange = exchange if exchange and exchange.line == place.follows else None
        if exchange is None:
            exchange = self._begin(record, reply, line, agent, place)
        elif exchange.usage and reply.usage.output_tokens >= exchange.usage.output_tokens:
            exchange.bill = reply.bill
            exchange.stop_reason = reply.stop_reason or exchange.stop_reason
        self._messages[key] = self._messages[by_counts] = self._last_exchange = exchange
        self._last_message = said
        return _TranscriptPlace(exchange.conversation or "", exchange.line, None)

    def _begin(
        self, record: Fields, reply: Response, line: int, agent: str, place: _TranscriptPlace
    ) -> Exchange:
        time_s = parse_time_s(record.get("timestamp"))
        exchange = make_exchange(None, reply, provider=Provider.ANTHROPIC)
        exchange.line, exchange.client = line, "claude-code"
        exchange.start_s = time_s and min(time_s, place.input_s or time_s)
        exchange.first_token_s = time_s if place.input_s else None
        exchange.conversation = self._branches.extend(agent, place.thread, place.follows, line)
        # The folder moves with each `cd`, and a session is known by its first.
        exchange.project = self._projects.setdefault(agent, text_at(record, "cwd"))
        self._exchanges.append(exchange)
        self._run.setdefault(_model_key(exchange.model), []).append(exchange)
        return exchange

    def _add_sums(self, sums: Fields, line: int, agent: str) -> None:
        """Count what a `result` line's sums hold beyond the messages."""
        stated: dict[str, Usage] = {}
        for model in sums:
            counts = object_at(sums, model)
            uncached, read, written, output = (token_count(counts, name) for name in _SUMMED)
            usage = Usage(uncached, read, written, 0, output)
            key = _model_key(model)
            stated[key] = Usage(*map(add, usage, stated.get(key, Usage())))
        for model, usage in stated.items():
            known = self._run.setdefault(model, [])
            if usage.prompt_tokens < _total(known).prompt_tokens:
                # The sums began anew, as they do in each run of a file that holds several.
                known[:] = [each for each in known if each.line > self._last_result]
            counted = _total(known)
            written = max(usage.written_tokens - counted.written_tokens, 0)
            rest = Usage(*(max(a - b, 0) for a, b in zip(usage, counted, strict=True)))
            rest = rest._replace(short_write_tokens=written)
            if rest.prompt_tokens:
                side = billed_exchange("anthropic", model, Bill(rest), None)
                side.line, side.client, side.conversation = line, "claude-code", agent
                side.requests, side.unjudged = None, Unjudged.SUM
                side.record_id = f"result {agent} {model} {usage[:]}"
                known.append(side)
                self._exchanges.append(side)
            elif known and (bill := known[-1].bill):
                # In this output a message's count is of its first few tokens only.
                output = bill.usage.output_tokens + rest.output_tokens
                known[-1].bill = bill._replace(usage=bill.usage._replace(output_tokens=output))
        self._last_result = line


def _model_key(model: str) -> str:
    return identity(model.removesuffix("[1m]"))


def _total(exchanges: list[Exchange]) -> Usage:
    usages = filter(None, (each.usage for each in exchanges))
    return Usage(*map(sum, zip(*usages, strict=True)))


def _agent(record: Fields) -> str:
    """Subagents share their session's id, and their own ids repeat across sessions."""
    session = text_at(record, "sessionId") or text_at(record, "session_id") or "session"
    agent = text_at(record, "agentId") or text_at(record, "parent_tool_use_id")
    if agent or record.get("isSidechain"):
        return f"{session}/{agent or 'subagent'}"
    return session
