"""Reads one request for the policy, and writes the policy's decision into its body."""

import logging
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from warmfront.apis.anthropic.markers import pin_top_level
from warmfront.apis.api import Dialect, Provider
from warmfront.apis.fields import object_at
from warmfront.apis.openai_chat.routed import is_openrouter
from warmfront.apis.table import detect_dialect, find_route
from warmfront.cache.names import family_name
from warmfront.gateway.credits import redeems_credit
from warmfront.gateway.gemini_caches import CacheUse
from warmfront.gateway.gemini_markers import MarkerUse
from warmfront.gateway.pipeline import Pipeline
from warmfront.gateway.reading import Body, exchange_of, read_body
from warmfront.gateway.splice import splice
from warmfront.gateway.wire import PROVIDER_URLS, Request, caller_of
from warmfront.policy.arrival import Arrival, Decision
from warmfront.policy.pings import can_ping
from warmfront.policy.staking import marked_body, read_arrival
from warmfront.policy.volatile import put_last
from warmfront.prompt.jsontext import encode
from warmfront.prompt.model import Feature, Marker, Prompt

logger = logging.getLogger(__name__)

_INLINE_BYTES = 2**19
"""A larger body is read on a thread, so that other streams keep flowing."""


class _Bodies(NamedTuple):
    original: Body
    stable: Body
    """With its tools in their earlier order, without its volatile lines, and split."""
    volatile: str = ""


class Rewriter:
    def __init__(self, pipeline: Pipeline, request: Request) -> None:
        self.original = self.outgoing = self.without_gemini_cache = request
        self.caller, self.route = caller_of(request), find_route(request.url)
        self.added: tuple[Marker, ...] = ()
        self.may_mark = False
        self.bill_kind: tuple[str, str, bool] | None = None
        """Requests of one kind either all get a bill or all get none."""
        self.gemini_use: CacheUse | MarkerUse | None = None
        self._refused_use: CacheUse | MarkerUse | None = None
        self._pipeline = pipeline
        self._bodies: _Bodies | None = None
        self._may_change = not self.caller.sealed

    @property
    def is_large(self) -> bool:
        return self.original.size_bytes > _INLINE_BYTES

    @property
    def has_changed(self) -> bool:
        return self.outgoing is not self.original

    def read_arrival(self) -> Arrival | None:
        """None for a request that has no prompt to look after."""
        if not (self.route and self.route.answers) or not (bodies := self._read()):
            return None
        pipeline, body = self._pipeline, bodies.stable
        about = exchange_of(self.original, body)
        dialect, now_s = detect_dialect(body, about.url), pipeline.clock()
        self.may_mark = self._can_mark(body, dialect)
        asks_for_bill = _asks_for_bill(body, dialect)
        self.bill_kind = self.original.origin, about.model[:256], asks_for_bill
        read = partial(
            read_arrival,
            workspace=self.caller.scope,
            rules=pipeline.catalog.rules(about.provider, about.model),
            rates=pipeline.catalog.rates(about.provider, about.model, now_s),
            now_s=now_s,
            pingable=(
                pipeline.pinger is not None
                and not self.caller.sealed
                and about.provider is not Provider.BEDROCK
                and can_ping(body, dialect)
            ),
            gets_bill=pipeline.policy.gets_bill(self.bill_kind, asks_for_bill),
            one_account=self.original.origin == PROVIDER_URLS["anthropic"],
        )
        arrival = read(self._named(body, dialect, about.model), body=body)
        if body is not bodies.original:
            arrival.original = read(self._named(bodies.original, dialect, about.model))
        return arrival

    def apply(self, decision: Decision) -> None:
        if self._may_change and (bodies := self._read()):
            changed = self._changed(bodies, decision)
            if changed is not bodies.original:
                parts = splice(self.original.body, bodies.original, changed)
                self.outgoing = self.original.with_body(parts)

    def restore(self) -> None:
        """From now on the request is as the client wrote it."""
        self.outgoing, self.added, self._may_change = self.original, (), False
        self._refused_use, self.gemini_use = self.gemini_use, None
        self.drop_bodies()

    def note_refusal(self, decision: Decision | None) -> None:
        """The upstream took the original and not the changed request."""
        pipeline, use = self._pipeline, self._refused_use
        if isinstance(use, CacheUse) and pipeline.gemini:
            pipeline.gemini.refused(use)
        elif isinstance(use, MarkerUse) and pipeline.gemini_markers:
            pipeline.gemini_markers.refused(use)
        elif decision:
            pipeline.policy.markers_refused(decision, pipeline.clock())
            logger.warning("The upstream rejected added markers, so the original was sent.")

    def drop_bodies(self) -> None:
        """A parsed body is twice the size of its text, and quick to parse again."""
        self._bodies = None

    def _changed(self, bodies: _Bodies, decision: Decision) -> Body:
        pipeline, scope, dialect = self._pipeline, self.caller.scope, decision.prompt.dialect
        self.added = decision.added
        if redeems_credit(bodies.original):
            self.added = pipeline.policy.markers_of_refused(scope, bodies.original)
        openrouter = is_openrouter(self.original.url)
        body = marked_body(bodies.stable, decision, self.added, openrouter=openrouter)
        if bodies.volatile:
            body = put_last(pin_top_level(body, decision.prompt), dialect, bodies.volatile)
        if pipeline.gemini and dialect == Dialect.GEMINI:
            self.gemini_use, with_cache = pipeline.gemini.use(self.original, body, scope)
            if self.gemini_use and body is not bodies.original:
                self.without_gemini_cache = self.original.with_body([encode(body)])
            return with_cache
        if pipeline.gemini_markers and openrouter and _is_unmarked_gemini_chat(decision.prompt):
            self.gemini_use, body = pipeline.gemini_markers.use(body, scope)
        return body

    def _read(self) -> _Bodies | None:
        if self._bodies is None and (body := read_body(self.original)) is not None:
            self._bodies = self._stabilized(body) if self._may_change else _Bodies(body, body)
        return self._bodies

    def _stabilized(self, original: Body) -> _Bodies:
        pipeline, scope, body, volatile = self._pipeline, self.caller.scope, original, ""
        dialect = detect_dialect(body, self.original.url)
        if pipeline.stabilizes:
            body = pipeline.policy.restore_tools(body, dialect, scope)
        if pipeline.moves_volatile:
            prompt = self._parse(body, dialect)
            # What is appended to a history that the provider holds would stay there.
            if not prompt.faults and Feature.HELD_HISTORY not in prompt.features:
                body, volatile = pipeline.policy.lift_volatile(body, prompt, scope)
        if pipeline.splits and self._can_mark(body, dialect):
            about = exchange_of(self.original, body)
            rules = pipeline.catalog.rules(about.provider, about.model)
            body = pipeline.policy.split(body, self._parse(body, dialect), rules, scope)
        return _Bodies(original, body, volatile)

    def _can_mark(self, body: Body, dialect: str) -> bool:
        # Nova's own format looks like Converse, but puts its markers elsewhere.
        lookalike = dialect == Dialect.CONVERSE and self.route and self.route.any_dialect
        return self._may_change and not lookalike and not redeems_credit(body)

    def _named(self, body: Body, dialect: str, model: str) -> Prompt:
        """Bedrock and Google name the model in the URL."""
        prompt = self._parse(body, dialect)
        return prompt if prompt.model else replace(prompt, model=model)

    def _parse(self, body: Body, dialect: str) -> Prompt:
        policy = self._pipeline.policy
        return (policy.parse_large if self.is_large else policy.parse)(body, dialect)


def _asks_for_bill(body: Body, dialect: str) -> bool:
    """Only Chat Completions leaves the usage out, from a stream that does not ask for it."""
    streams_chat = dialect == Dialect.OPENAI_CHAT and body.get("stream")
    return not streams_chat or bool(object_at(body, "stream_options").get("include_usage"))


def _is_unmarked_gemini_chat(prompt: Prompt) -> bool:
    is_gemini = family_name(prompt.model).startswith("gemini")
    return is_gemini and prompt.dialect == Dialect.OPENAI_CHAT and not prompt.marker_slots
