"""Judges a request whose body holds its whole prompt, against a mirror of the provider's cache."""

from warmfront.apis.api import Dialect
from warmfront.apis.exchange import UNKNOWN_MODEL
from warmfront.cache.usage import Usage
from warmfront.diagnosis import usage_only
from warmfront.diagnosis.explain import Case, Loss
from warmfront.diagnosis.facts import Facts
from warmfront.diagnosis.judging import Context, lacks_writes
from warmfront.diagnosis.layout.judge import LayoutJudge
from warmfront.diagnosis.lineage.blind_spots import Sight
from warmfront.diagnosis.lineage.content import Kinship
from warmfront.diagnosis.outline import outline
from warmfront.diagnosis.recall import Recall
from warmfront.diagnosis.replay import Replay
from warmfront.diagnosis.request import TrackedRequest
from warmfront.diagnosis.results import Cause, Diagnosis, Estimate, Unjudged
from warmfront.diagnosis.thresholds import slack_tokens


class BodyJudge:
    def __init__(self, context: Context, recall: Recall | None, layouts: LayoutJudge) -> None:
        self.replay = Replay(context.limits)
        self._context, self._recall, self._layouts = context, recall, layouts

    def judge(
        self, facts: Facts, request: TrackedRequest, diagnosis: Diagnosis, *, remember: bool
    ) -> None:
        context, rules = self._context, facts.rules
        case = self.replay.open(request, facts.body, rules)
        if self._recall and self._recall.restore(case, self.replay):
            case = self.replay.open(request, facts.body, rules)
        predicted = case.outcome.usage
        diagnosis.predicted, diagnosis.estimated = Estimate(predicted), case.estimated
        if case.parent and case.parent.kinship is not Kinship.FORK and not diagnosis.conversation:
            diagnosis.conversation = case.parent.request.conversation
        request.conversation = context.name_conversation(diagnosis)

        # Without a bill that can be used, the rules alone can still show a miss.
        missing = self._missing(facts, request, diagnosis, predicted)
        billed = None if missing else facts.usage
        if billed:
            case.outcome = self.replay.mirror.settle(request, billed, rules)
        usage = case.outcome.usage
        sight = Sight.BODY_WITHOUT_MODEL if facts.model == UNKNOWN_MODEL else Sight.BODY
        loss = _loss(case, facts)
        if loss and facts.rewritten and loss.cause in (Cause.NO_MARKER, Cause.BELOW_MINIMUM):
            missing = missing or Unjudged.NO_MARKERS
        elif loss:
            diagnosis.miss, missing = context.miss(facts, diagnosis, loss, usage), None
            diagnosis.miss.outline = outline(case, loss.readable_tokens, loss.change)
        elif _needs_no_count(facts, missing, predicted):
            missing = None
        if not (loss or missing or case.is_next_turn):
            hidden = context.may_hide_miss(facts, sight, usage, facts.conversation)
            missing = Unjudged.NO_EARLIER_REQUEST if hidden else None
        diagnosis.unjudged = missing

        if not remember:
            return
        self._layouts.judge(facts, case, diagnosis)
        self.replay.commit(case)
        if self._recall:
            self._recall.note(request, case.outcome)
        left = usage.prompt_tokens if rules.automatic else usage.cached_tokens
        context.blind_spots.note(facts.scope, sight, facts.conversation, left, request.start_s)
        if facts.conversation or request.sent.dialect == Dialect.OPENAI_RESPONSES:
            recent = context.bills.recent(request.scope, request.conversation)
            usage_only.record(recent, facts, usage)

    def _missing(
        self, facts: Facts, request: TrackedRequest, diagnosis: Diagnosis, predicted: Usage
    ) -> Unjudged | None:
        """What keeps the bill from being compared with the prediction."""
        if facts.bill is None:
            return None if diagnosis.by_prediction else Unjudged.NO_USAGE
        if facts.usage is None:
            return Unjudged.SEVERAL_CALLS
        if request.prompt.markers and self._context.lacks_counts(facts, facts.usage):
            return Unjudged.NO_CACHE_COUNTS
        if lacks_writes(facts):
            unbilled = predicted.prompt_tokens - facts.usage.prompt_tokens
            due = predicted.written_tokens if facts.bill.counts_cache else predicted.cached_tokens
            if due and 2 * unbilled > due and 4 * facts.usage.uncached_tokens <= due:
                return Unjudged.NO_CACHE_COUNTS
        return None


def _loss(case: Case, facts: Facts) -> Loss | None:
    case.evicted = facts.evicted
    loss, bill = case.explain(), facts.bill
    if loss is None or (loss.cause is Cause.BELOW_MINIMUM and facts.marked_on_trial):
        return None
    if bill and bill.stated_miss:
        loss = usage_only.as_stated(loss, bill.stated_miss, case.outcome.usage, facts.rules)
    # A bill that sums several calls cannot be split, but one that read enough is no miss.
    if loss and bill and facts.usage is None and bill.usage.read_tokens >= loss.readable_tokens:
        return None
    return loss


def _needs_no_count(facts: Facts, missing: Unjudged | None, predicted: Usage) -> bool:
    """Whether the bodies alone show that there was nothing to read.

    That holds for a server that leaves out a count of zero, and for a bill of several calls.
    """
    unread = not (facts.bill and facts.bill.usage.read_tokens)
    nothing = unread and predicted.read_tokens <= slack_tokens(facts.rules)
    silent = missing is Unjudged.NO_CACHE_COUNTS and facts.rules.evicts
    return nothing and (silent or missing is Unjudged.SEVERAL_CALLS)
