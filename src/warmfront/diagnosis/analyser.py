"""Exchanges in, diagnoses out: one cache, in time order, in bounded memory."""

from collections.abc import Iterator

from cachetools import LRUCache

from warmfront.apis.anthropic.request import attribution
from warmfront.apis.api import Dialect, Provider
from warmfront.apis.exchange import Exchange
from warmfront.apis.gemini.caches import changed_cache, creates_cache
from warmfront.apis.parts import Memo
from warmfront.cache.catalog import Catalog
from warmfront.cache.names import identity
from warmfront.cache.rules import Rules
from warmfront.cache.usage import Usage
from warmfront.cache.validation import rejections
from warmfront.diagnosis import clients, fixes, usage_only
from warmfront.diagnosis.evidence import (
    Moment,
    billed_usage,
    drops_system,
    prompt_of,
    prompt_usage,
    track,
)
from warmfront.diagnosis.explain import Loss
from warmfront.diagnosis.explicit_caches import change_cost, creation_cost
from warmfront.diagnosis.lineage.content import Kinship
from warmfront.diagnosis.lineage.references import References
from warmfront.diagnosis.lineage.usage import UsageLineage
from warmfront.diagnosis.mirror import LiveEntry
from warmfront.diagnosis.outline import outline
from warmfront.diagnosis.pricing import billed_cost, priced_miss, rates_of
from warmfront.diagnosis.replay import Replay
from warmfront.diagnosis.request import TrackedRequest
from warmfront.diagnosis.results import Cause, Diagnosis, Miss, Unjudged
from warmfront.prompt.keys import key_root
from warmfront.prompt.model import Feature, Prompt, PromptError

_TICK_S = 1e-5
"""How far apart exchanges without times are taken to be: in order, and never near an expiry."""
_MOST_TENTATIVE = 1000


class Analyser:
    """Not safe to share between threads. It keeps recent prompts in memory, and nothing else."""

    def __init__(self, catalog: Catalog | None = None, excerpts: bool = True) -> None:
        """Without `excerpts`, no diagnosis quotes a prompt."""
        self._catalog = catalog or Catalog()
        self._excerpts = excerpts
        self._memo = Memo()
        self._replay = Replay()
        self._by_usage = UsageLineage()
        self._references = References()
        self._tentative: LRUCache[object, tuple[Diagnosis, Miss]] = LRUCache(_MOST_TENTATIVE)
        self._clock_s = 0.0
        self._conversations = 0

    def live_entries(self, now_s: float) -> Iterator[LiveEntry]:
        return self._replay.mirror.live(now_s)

    def observe(self, exchange: Exchange) -> Diagnosis:
        """Explain an exchange by those before it, and remember it for those to come.

        Where usage alone leaves a miss in doubt, the next request can add it to this diagnosis.
        """
        return self.trace(exchange)[0]

    def preview(self, exchange: Exchange) -> Diagnosis:
        """Explain an exchange that may yet be abandoned, so that none will be explained by it."""
        return self.trace(exchange, remember=False)[0]

    def trace(
        self, exchange: Exchange, *, remember: bool = True
    ) -> tuple[Diagnosis, TrackedRequest | None]:
        """As `observe`, with the request's keys and sizes if its body holds the whole prompt."""
        request = None
        rules = self._catalog.rules(exchange.provider, exchange.model)
        moment = self._moment(exchange)
        try:
            prompt = (
                exchange.prompt if exchange.request is None else prompt_of(exchange, self._memo)
            )
        except PromptError:
            # A body that is no prompt still has a bill.
            prompt = None
        diagnosis = Diagnosis(
            file=exchange.file,
            line=exchange.line,
            provider=exchange.provider,
            model=exchange.model,
            workspace=exchange.workspace,
            start_s=exchange.start_s,
            first_token_s=exchange.first_token_s,
            status=exchange.status,
            stop_reason=exchange.stop_reason,
            conversation=exchange.conversation or "",
            markers=None if prompt is None else prompt.marker_slots,
            billed=billed_usage(exchange, prompt, rules),
            predicted=None,
            estimated=False,
            cost=None,
            miss=None,
            project=exchange.project,
            client=exchange.client,
            requests=exchange.requests,
            unjudged=Unjudged(exchange.unjudged) if exchange.unjudged else None,
        )
        if prompt is not None and diagnosis.billed is None:
            diagnosis.rejection = next(iter(rejections(prompt, rules)), None)
        if diagnosis.billed is None and (diagnosis.rejection or (exchange.status or 0) >= 400):
            self._name_conversation(diagnosis)
        elif exchange.provider is Provider.GEMINI and self._store(exchange, prompt, diagnosis):
            self._name_conversation(diagnosis)
            return diagnosis, None
        elif prompt is None and diagnosis.unjudged:
            self._name_conversation(diagnosis)
        elif prompt is None or Feature.HELD_HISTORY in prompt.features:
            self._observe_bill(exchange, prompt, diagnosis, moment, rules)
        else:
            request = track(exchange, prompt, moment, rules)
            self._observe_request(exchange, request, diagnosis, rules, remember)
        diagnosis.cost = billed_cost(exchange, diagnosis.usage, self._catalog)
        if exchange.provider is Provider.OPENAI and remember:
            self._references.answered(exchange, diagnosis.conversation)
        return diagnosis, request

    def _observe_request(
        self,
        exchange: Exchange,
        request: TrackedRequest,
        diagnosis: Diagnosis,
        rules: Rules,
        remember: bool,
    ) -> None:
        prompt, moment = request.sent, Moment(request.start_s, request.visible_s)
        case = self._replay.open(request, exchange.request, rules)
        diagnosis.predicted, diagnosis.estimated = case.outcome.usage, case.estimated
        if case.parent and case.parent.kinship is not Kinship.FORK and not diagnosis.conversation:
            diagnosis.conversation = case.parent.request.conversation
        request.conversation = self._name_conversation(diagnosis)
        billed = prompt_usage(exchange, prompt, diagnosis.billed)
        summed = diagnosis.billed if billed is None else None
        if billed and request.prompt.markers and _lacks_counts(exchange, billed, rules):
            # The rules alone can still show a miss.
            billed, diagnosis.unjudged = None, Unjudged.NO_CACHE_COUNTS
        if billed is not None:
            case.outcome = self._replay.mirror.settle(request, billed, rules)
        case.evicted = exchange.evicted
        loss = case.explain()
        if loss and loss.cause is Cause.BELOW_MINIMUM and exchange.marked_on_trial:
            loss = None
        if loss and exchange.bill and exchange.bill.stated_miss:
            loss = usage_only.as_stated(loss, exchange.bill.stated_miss, case.outcome.usage, rules)
        # A bill that sums several calls cannot be split, but one that read enough is no miss.
        if loss and not (summed and summed.read_tokens >= loss.readable_tokens):
            diagnosis.miss = self._miss(exchange, loss, case.outcome.usage, rules)
            diagnosis.miss.outline = outline(case, loss.readable_tokens, loss.change)
            diagnosis.unjudged = None
        diagnosis.dropped_system = drops_system(exchange, prompt)
        if not remember:
            return
        self._replay.commit(case)
        if billed and (exchange.conversation or prompt.dialect == Dialect.OPENAI_RESPONSES):
            recent = self._by_usage.recent(request.scope, request.conversation)
            usage_only.record(recent, exchange.model, moment, billed, rules)

    def _miss(self, exchange: Exchange, loss: Loss, usage: Usage, rules: Rules) -> Miss:
        miss = priced_miss(loss, usage, rules, rates_of(exchange, usage, self._catalog))
        header = attribution(exchange.request or {}).partition("\n")[0]
        in_header = miss.path in ("system", "system.0.text") and (miss.offset or 0) < len(header)
        in_header &= miss.cause is Cause.SYSTEM_CHANGED and "claude" not in exchange.model
        miss.fix = clients.tailored(exchange.client, miss.cause, miss.fix, in_attribution=in_header)
        if not self._excerpts:
            miss.before = miss.after = None
        return miss

    def _observe_bill(
        self,
        exchange: Exchange,
        prompt: Prompt | None,
        diagnosis: Diagnosis,
        moment: Moment,
        rules: Rules,
    ) -> None:
        """The prompt is unknown, or known only in part."""
        read_tokens = None
        if prompt is not None:
            read_tokens = self._references.cache_tokens(exchange)
            diagnosis.conversation = (
                exchange.conversation or self._references.conversation(exchange) or ""
            )
        scope, model = exchange.scope, identity(exchange.model)
        usage = prompt_usage(exchange, prompt, diagnosis.billed)
        if usage is None and diagnosis.billed:
            diagnosis.unjudged = Unjudged.SEVERAL_CALLS
        elif usage and _lacks_counts(exchange, usage, rules):
            usage, diagnosis.unjudged = None, Unjudged.NO_CACHE_COUNTS
        # Without an id, the bill itself tells what it continues, so nothing can be predicted.
        nameless = prompt is None and not diagnosis.conversation
        if nameless and usage:
            new_name = self._name_conversation(diagnosis)
            root = key_root(*scope, model)
            follows_another = self._by_usage.has_seen(root)
            diagnosis.conversation = self._by_usage.link(root, usage, rules, new_name)
            if follows_another and diagnosis.conversation == new_name and _is_long(usage, rules):
                diagnosis.unjudged = Unjudged.NO_CONVERSATION
        if not diagnosis.conversation:
            self._name_conversation(diagnosis)
        if read_tokens is None:
            recent = self._by_usage.recent(scope, diagnosis.conversation)
            if not nameless:
                read_tokens = usage_only.expected_read(recent, model, moment.start_s, rules)
            if usage:
                loss = usage_only.record(recent, exchange.model, moment, usage, rules)
                self._judge_bill(exchange, diagnosis, loss, usage, rules, nameless=nameless)
        if read_tokens is not None:
            sent_tokens = sum(block.tokens for block in prompt.blocks) if prompt else 0
            diagnosis.predicted = Usage(sent_tokens, read_tokens)

    def _judge_bill(
        self,
        exchange: Exchange,
        diagnosis: Diagnosis,
        loss: Loss | None,
        usage: Usage,
        rules: Rules,
        *,
        nameless: bool,
    ) -> None:
        if exchange.bill and exchange.bill.stated_miss:
            loss = usage_only.as_stated(loss, exchange.bill.stated_miss, usage, rules)
        if loss is None:
            if usage.uncached_tokens >= rules.min_tokens and not (
                usage.cached_tokens or rules.step_tokens
            ):
                # It has no marker, and nothing says how much of it was sent before.
                diagnosis.unjudged = Unjudged.NO_REQUEST
            return
        if nameless and loss.cause is Cause.UNEXPLAINED:
            # A nameless bill that timing cannot explain may as well begin a conversation.
            diagnosis.unjudged = Unjudged.NO_CONVERSATION
            return
        miss, key = (
            self._miss(exchange, loss, usage, rules),
            (exchange.scope, diagnosis.conversation),
        )
        if loss.tentative:
            self._tentative[key] = diagnosis, miss
            return
        diagnosis.miss, diagnosis.unjudged = miss, None
        if loss.fix is fixes.FROZEN_READ and (earlier := self._tentative.pop(key, None)):
            earlier[0].miss = earlier[1]

    def _store(self, exchange: Exchange, prompt: Prompt | None, diagnosis: Diagnosis) -> bool:
        """Price a call that creates, extends or deletes an explicit cache. False for any other."""
        context = exchange.start_s or self._clock_s, self._references, self._catalog
        if name := changed_cache(exchange.method, exchange.url):
            diagnosis.cost = change_cost(exchange, name, *context)
            diagnosis.model, diagnosis.billed, diagnosis.markers = exchange.model, Usage(), 0
            return True
        if not creates_cache(exchange.request or {}, exchange.url):
            return False
        if prompt is not None:
            diagnosis.predicted = Usage(0, 0, sum(block.tokens for block in prompt.blocks))
        diagnosis.cost = creation_cost(exchange, diagnosis.usage.prompt_tokens, *context)
        return True

    def _moment(self, exchange: Exchange) -> Moment:
        start_s = exchange.start_s
        if start_s is None:
            self._clock_s += _TICK_S
            return Moment(self._clock_s, self._clock_s)
        visible_s = max(start_s, exchange.first_token_s) if exchange.first_token_s else start_s
        if visible_s > self._clock_s:
            self._clock_s = visible_s
        return Moment(start_s, visible_s)

    def _name_conversation(self, diagnosis: Diagnosis) -> str:
        """Name a new conversation after where or when it began."""
        if not diagnosis.conversation:
            self._conversations += 1
            where = f"{diagnosis.file}:{diagnosis.line}"
            when = f"{diagnosis.start_s or 0:.0f}-{self._conversations}"
            diagnosis.conversation = where if diagnosis.file else when
        return diagnosis.conversation


def _is_long(usage: Usage, rules: Rules) -> bool:
    """Whether enough of a prompt went unread for a miss to hide in it."""
    return usage.prompt_tokens - usage.read_tokens >= rules.min_tokens


def _lacks_counts(exchange: Exchange, usage: Usage, rules: Rules) -> bool:
    """Bedrock itself leaves the counts out where nothing was cached."""
    if exchange.bill is None or exchange.bill.counts_cache:
        return False
    return _is_long(usage, rules) and not (exchange.provider is Provider.BEDROCK and exchange.url)
