"""Claude Code's transcripts, which hold each response's usage and no request.

A message is written a block a line, with tool results in between, and only its last line has
the final output count. Lines link to their parent, so a rewind shows as a fork.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from warmfront.apis.api import Provider
from warmfront.apis.exchange import Exchange, make_exchange
from warmfront.apis.fields import object_at, text_at
from warmfront.apis.reader import read_response
from warmfront.logs.formats.base import LogFormat
from warmfront.logs.values import parse_time_s
from warmfront.prompt.jsontext import Fields

_OWN_FIELDS = ("sessionId", "session_id", "uuid", "leafUuid", "messageId")


class _Place(NamedTuple):
    """Where a line stands in its conversation."""

    thread: str
    last_message: str
    """The id of the response that it follows."""
    input_s: float | None
    """When the latest input since that response was written: the next request starts then."""


class Transcript(LogFormat):
    name = "a Claude Code transcript"

    def __init__(self, *context: Any) -> None:
        super().__init__(*context)
        self._messages: dict[tuple[str, str], Exchange] = {}
        self._places: dict[str, _Place] = {}
        self._latest: dict[str, _Place] = {}
        self._heads: dict[str, str] = {}
        self._threads: dict[str, int] = {}

    def recognises(self, record: Fields) -> bool:
        """Each release adds kinds of line, so within a transcript any kind is taken."""
        return isinstance(record.get("type"), str) and (
            bool(self._latest)
            or record["type"] in ("assistant", "user", "summary")
            or any(name in record for name in _OWN_FIELDS)
        )

    def read(self, record: Fields, line: int) -> Iterable[Exchange]:
        agent = _agent(record)
        time_s = parse_time_s(record.get("timestamp"))
        place = self._parent(record, agent)
        if record["type"] == "assistant":
            place = self._add_response(record, line, agent, place, time_s)
        elif record["type"] in ("user", "attachment", "system") and time_s is not None:
            place = place._replace(input_s=max(time_s, place.input_s or 0))
        self._latest[agent] = place
        if uuid := text_at(record, "uuid"):
            self._places[uuid] = place
        return ()

    def finish(self) -> Iterable[Exchange]:
        return self._messages.values()

    def _parent(self, record: Fields, agent: str) -> _Place:
        # Old releases wrote all subagents into the main file, with no id.
        starts_subagent = agent.endswith("/subagent") and not record.get("parentUuid")
        if starts_subagent or record.get("subtype") == "compact_boundary":
            return _Place(self._new_thread(agent), "", None)
        known = self._places.get(text_at(record, "parentUuid")) or self._latest.get(agent)
        return known or _Place(self._new_thread(agent), "", None)

    def _new_thread(self, agent: str) -> str:
        number = self._threads[agent] = self._threads.get(agent, 0) + 1
        return agent if number == 1 else f"{agent}#{number}"

    def _add_response(
        self, record: Fields, line: int, agent: str, place: _Place, time_s: float | None
    ) -> _Place:
        message = object_at(record, "message")
        reply = read_response(message)
        # The client writes errors and interruptions as messages that no API sent.
        if reply.usage is None or not any(reply.usage) or reply.model == "<synthetic>":
            return place
        message_id = text_at(message, "id") or text_at(record, "requestId") or f"line {line}"
        key = message_id, text_at(record, "requestId")
        exchange = self._messages.get(key)
        if exchange is None:
            exchange = make_exchange(None, reply, provider=Provider.ANTHROPIC)
            exchange.line = line
            exchange.start_s = time_s and min(time_s, place.input_s or time_s)
            exchange.first_token_s = time_s if place.input_s else None
            forks = self._heads.get(place.thread, place.last_message) != place.last_message
            exchange.conversation = self._new_thread(agent) if forks else place.thread
            self._heads[exchange.conversation] = message_id
            self._messages[key] = exchange
        elif exchange.usage and reply.usage.output_tokens >= exchange.usage.output_tokens:
            exchange.bill = reply.bill
            exchange.stop_reason = reply.stop_reason or exchange.stop_reason
        return _Place(exchange.conversation or "", message_id, None)


def _agent(record: Fields) -> str:
    """Subagents share their session's id, and their own ids repeat across sessions."""
    session = text_at(record, "sessionId") or text_at(record, "session_id") or "session"
    agent = text_at(record, "agentId") or text_at(record, "parent_tool_use_id")
    if agent or record.get("isSidechain"):
        return f"{session}/{agent or 'subagent'}"
    return session
