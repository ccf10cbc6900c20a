"""Codex's rollouts, which hold each response's usage and no request.

A response may be recorded twice, in a `token_usage_record` and then in a `token_count`. The latter
is written again when nothing was sent, and a fork opens with a copy of its parent's.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from warmfront.apis.exchange import Exchange
from warmfront.apis.fields import object_at, text_at, token_count
from warmfront.apis.openai_chat.bill import split_prompt
from warmfront.apis.reader import read_terms
from warmfront.cache.bill import STANDARD, Bill, StatedMiss, Terms
from warmfront.cache.usage import Usage
from warmfront.logs.formats.base import (
    Branches,
    LogFormat,
    Origin,
    billed_exchange,
    needed_count,
    only,
    placed,
)
from warmfront.logs.values import parse_time_s
from warmfront.prompt.jsontext import Fields

_KINDS = ("session_meta", "turn_context", "response_item", "event_msg", "token_usage_record")
_COPYING_S = 1.0
"""A parent's history is stamped within this time of the fork."""


@dataclass(slots=True)
class _Session:
    meta: Fields
    thread: str
    copying: bool
    """Whether the lines are still its parent's."""
    opened_s: float
    orders_turns: bool = False
    model: str = ""
    effort: str | None = None
    terms: Terms = STANDARD
    sent_terms: Terms | None = None
    total: object = None
    recorded: Usage | None = None
    """Of a `token_usage_record` whose `token_count` is yet to come."""
    input_at: object = None
    start_at: object = None
    """The time of the last input before the answer now being written."""


class Rollout(LogFormat):
    name = "a Codex rollout"
    skim = only(
        "type timestamp ordinal",
        payload=only(
            "type role id cwd model model_provider effort forked_from_id turn_id thread_id "
            "response_id subagent_history_start_ordinal usage info thread_settings "
            "collaboration_mode"
        ),
    )

    def __init__(self, origin: Origin) -> None:
        super().__init__(origin)
        self._branches = Branches()
        self._session: _Session | None = None

    def recognises(self, record: Fields) -> bool:
        return "payload" in record and (bool(self._session) or record.get("type") in _KINDS)

    def read(self, record: Fields, line: int) -> Iterable[Exchange]:
        kind, payload, at = (
            record.get("type"),
            object_at(record, "payload"),
            record.get("timestamp"),
        )
        session = self._session
        if session is None or (kind == "session_meta" and not session.copying):
            session = self._open(payload if kind == "session_meta" else {}, at)
        if session.copying:
            session.copying = not _is_own(session, record, payload)
        item = text_at(payload, "type")
        if kind == "response_item":
            if item.endswith("_output") or payload.get("role") in ("user", "developer"):
                session.input_at = at
            else:
                session.start_at = session.start_at or session.input_at
        elif item == "token_count":
            return placed(_counted(session, object_at(payload, "info"), at), line)
        elif kind == "token_usage_record":
            return placed(_recorded(session, payload, at), line)
        elif kind == "turn_context":
            session.model = text_at(payload, "model") or session.model
            session.effort = _effort(payload)
        elif item == "thread_settings_applied":
            _apply(session, object_at(payload, "thread_settings"))
        elif item in ("task_started", "user_message"):
            session.input_at, session.start_at = at, None
        elif kind == "compacted":
            session.thread = self._branches.start(text_at(session.meta, "id"))
        return ()

    def _open(self, meta: Fields, at: object) -> _Session:
        if self._session is None or self._session.meta.get("id") != meta.get("id"):
            thread = self._branches.start(text_at(meta, "id") or self.origin.name)
            forked = bool(meta.get("forked_from_id") or meta.get("subagent_history_start_ordinal"))
            self._session = _Session(meta, thread, forked, parse_time_s(at) or 0.0)
        return self._session


def _effort(settings: Fields) -> str:
    in_mode = object_at(object_at(settings, "collaboration_mode"), "settings")
    stated = text_at(settings, "effort") or text_at(settings, "reasoning_effort")
    return stated or text_at(in_mode, "reasoning_effort")


def _apply(session: _Session, settings: Fields) -> None:
    """They hold until the next such event. No other line states the tier."""
    tier = text_at(settings, "service_tier")
    session.terms = read_terms({"service_tier": "priority" if tier == "fast" else tier}, {})
    session.model = text_at(settings, "model") or session.model
    session.effort = _effort(settings) or session.effort


def _is_own(session: _Session, record: Fields, payload: Fields) -> bool:
    """Whether a fork's own lines begin here."""
    first, ordinal = session.meta.get("subagent_history_start_ordinal"), record.get("ordinal")
    if isinstance(first, int) and isinstance(ordinal, int):
        return ordinal >= first
    own, turn = text_at(session.meta, "id"), text_at(payload, "turn_id")
    if payload.get("type") == "task_started" and own[14:15] == turn[14:15] == "7":
        # A UUID of version 7 starts with its time.
        session.orders_turns = True
        return turn[:13] >= own[:13]
    if session.orders_turns:
        return False
    return (parse_time_s(record.get("timestamp")) or 0.0) > session.opened_s + _COPYING_S


def _recorded(session: _Session, payload: Fields, at: object) -> Exchange | None:
    own = session.meta.get("id")
    if session.copying or (own and payload.get("thread_id", own) != own):
        return None
    bill = _bill(object_at(payload, "usage"))
    session.recorded = bill.usage
    return _exchange(session, bill, at, text_at(payload, "response_id"))


def _counted(session: _Session, info: Fields, at: object) -> Exchange | None:
    total = info.get("total_token_usage")
    if not info or (total and total == session.total):
        return None
    session.total = total
    if session.copying:
        return None
    bill, recorded = _bill(object_at(info, "last_token_usage")), session.recorded
    session.recorded = None
    return None if bill.usage == recorded else _exchange(session, bill, at, "")


def _bill(usage: Fields) -> Bill:
    counts = split_prompt(
        needed_count(usage, "input_tokens"),
        token_count(usage, "cached_input_tokens"),
        token_count(usage, "cache_write_input_tokens"),
        0,
        token_count(usage, "output_tokens"),
    )
    return Bill(counts, counts_cache=usage.get("cached_input_tokens") is not None)


def _exchange(session: _Session, bill: Bill, at: object, response_id: str) -> Exchange | None:
    """None for the zeros that follow an overflow of the context."""
    if not any(bill.usage):
        return None
    if session.sent_terms not in (None, session.terms):
        bill = bill._replace(stated_miss=StatedMiss("service_tier_changed"))
    if session.terms is not STANDARD:
        bill = bill._replace(terms=session.terms)
    start_s = parse_time_s(session.start_at or session.input_at or at)
    session.sent_terms, session.start_at, session.input_at = session.terms, None, at
    meta = session.meta
    exchange = billed_exchange(text_at(meta, "model_provider"), session.model, bill, start_s)
    exchange.conversation, exchange.project = session.thread, text_at(meta, "cwd")
    exchange.client, exchange.response_id = "codex", response_id
    exchange.effort = session.effort
    return exchange
