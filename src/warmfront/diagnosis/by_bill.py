"""Judges a request whose prompt is unknown, or known only in part, by usage and timing."""

from cachetools import LRUCache

from warmfront.cache.names import identity
from warmfront.cache.usage import Usage
from warmfront.diagnosis import fixes, usage_only
from warmfront.diagnosis.facts import Facts
from warmfront.diagnosis.judging import Context, is_long, lacks_writes
from warmfront.diagnosis.lineage.blind_spots import Sight
from warmfront.diagnosis.lineage.usage import BilledRequest, cached_tokens
from warmfront.diagnosis.results import Cause, Diagnosis, Estimate, Miss, Unjudged
from warmfront.prompt.keys import key_root

_MOST_TENTATIVE = 1000
_NAMED = Sight.NAMED_BILL


class BillJudge:
    def __init__(self, context: Context) -> None:
        self._context = context
        most = min(_MOST_TENTATIVE, context.limits.conversations)
        self._tentative: LRUCache[object, tuple[Diagnosis, Miss]] = LRUCache(most)

    def judge(self, facts: Facts, diagnosis: Diagnosis) -> None:
        if facts.stands_alone:
            return
        context, prompt = self._context, facts.prompt
        if prompt is not None and not facts.conversation:
            diagnosis.conversation = context.references.conversation(facts) or ""
        name = diagnosis.conversation or None
        missing = self._missing(facts, diagnosis)
        usage = None if missing else facts.usage
        read_tokens = context.references.cache_tokens(facts)
        if read_tokens is not None:
            # The provider reads the explicit cache that a request names, or refuses the request.
            diagnosis.unjudged = missing
        elif prompt is None and name is None:
            # Without an id, the bill itself tells what it continues, so nothing can be predicted.
            diagnosis.unjudged = self._nameless(facts, diagnosis, usage) if usage else missing
            self._note(facts, Sight.NAMELESS_BILL, None, usage)
        else:
            recent = context.bills.recent(facts.scope, name or context.name_conversation(diagnosis))
            model, start_s = identity(facts.model), facts.moment.start_s
            read_tokens = usage_only.expected_read(recent, model, start_s, facts.rules)
            unknown_start = prompt is not None and not recent
            diagnosis.unjudged = (
                self._compare(facts, diagnosis, usage, recent) if usage else missing
            )
            if usage and not (diagnosis.miss or diagnosis.unjudged):
                hidden = context.may_hide_miss(facts, _NAMED, usage, name)
                if hidden if prompt is None else unknown_start and is_long(facts, usage):
                    diagnosis.unjudged = Unjudged.NO_EARLIER_REQUEST
            if prompt is None:
                self._note(facts, _NAMED, name, usage)
        if read_tokens is not None:
            sent_tokens = sum(block.tokens for block in prompt.blocks) if prompt else 0
            diagnosis.predicted = Estimate(Usage(sent_tokens, read_tokens))

    def _missing(self, facts: Facts, diagnosis: Diagnosis) -> Unjudged | None:
        """What keeps the bill from being compared with earlier ones."""
        if facts.bill is None:
            return Unjudged.NO_RESPONSE if diagnosis.by_prediction else Unjudged.NO_USAGE
        if facts.usage is None:
            return Unjudged.SEVERAL_CALLS
        if facts.bill.counts_cache and facts.bill.counts_writes and not facts.rules.evicts:
            return None
        # With no read either, it may be a miss that wrote its whole prompt again.
        unread = not facts.usage.read_tokens and not is_long(facts, facts.usage)
        if self._context.lacks_counts(facts, facts.usage) or (unread and lacks_writes(facts)):
            return Unjudged.NO_CACHE_COUNTS
        return None

    def _note(self, facts: Facts, sight: Sight, name: str | None, usage: Usage | None) -> None:
        if usage and not lacks_writes(facts):
            left: int | None = cached_tokens(usage, facts.rules)
        elif usage and not usage.read_tokens:
            left = 0
        else:
            sight, left = Sight.NOTHING, None
        self._context.blind_spots.note(facts.scope, sight, name, left, facts.moment.start_s)

    def _nameless(self, facts: Facts, diagnosis: Diagnosis, usage: Usage) -> Unjudged | None:
        context = self._context
        new_name = context.name_conversation(diagnosis)
        root = key_root(*facts.scope, identity(facts.model))
        diagnosis.conversation = context.bills.link(root, usage, facts.rules, new_name)
        recent = context.bills.recent(facts.scope, diagnosis.conversation)
        missing = self._compare(facts, diagnosis, usage, recent, nameless=True)
        if diagnosis.miss:
            return None
        unlinked = diagnosis.conversation == new_name and context.blind_spots.has_seen(facts.scope)
        if unlinked and is_long(facts, usage) and (usage.cached_tokens or not missing):
            return Unjudged.NO_CONVERSATION
        hidden = context.may_hide_miss(facts, Sight.NAMELESS_BILL, usage, None)
        return missing or (Unjudged.NO_EARLIER_REQUEST if hidden else None)

    def _compare(
        self,
        facts: Facts,
        diagnosis: Diagnosis,
        usage: Usage,
        recent: list[BilledRequest],
        *,
        nameless: bool = False,
    ) -> Unjudged | None:
        """Put any miss into the diagnosis. Otherwise say what keeps one from being ruled out."""
        rules, key = facts.rules, (facts.scope, diagnosis.conversation)
        loss, in_doubt, diagnosis.omits_writes = usage_only.record(recent, facts, usage)
        if stated := facts.bill and facts.bill.stated_miss:
            loss = usage_only.as_stated(loss, stated, usage, rules)
            in_doubt &= stated.reason != "context_compacted"
        if loss is None:
            if usage.uncached_tokens >= rules.min_tokens and not (
                usage.cached_tokens or rules.automatic
            ):
                # It has no marker, and nothing says how much of it was sent before.
                return Unjudged.NO_REQUEST
            return Unjudged.MAY_BE_NEW if in_doubt else None
        if nameless and loss.cause is Cause.UNEXPLAINED:
            # A nameless bill that timing cannot explain may as well begin a conversation.
            return Unjudged.NO_CONVERSATION
        miss = self._context.miss(facts, diagnosis, loss, usage)
        if loss.tentative:
            self._tentative[key] = diagnosis, miss
            return Unjudged.MAY_BE_NEW
        diagnosis.miss = miss
        if loss.fix is fixes.FROZEN_READ and (earlier := self._tentative.pop(key, None)):
            earlier[0].miss, earlier[0].unjudged = earlier[1], None
        return None
