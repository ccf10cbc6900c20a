"""What judging by bodies and judging by bills share."""

from warmfront.apis.api import Provider
from warmfront.cache.rules import Rules
from warmfront.cache.usage import Usage
from warmfront.diagnosis import clients, fixes
from warmfront.diagnosis.explain import Loss
from warmfront.diagnosis.facts import Facts
from warmfront.diagnosis.limits import Limits
from warmfront.diagnosis.lineage.blind_spots import BlindSpots, Sight
from warmfront.diagnosis.lineage.references import References
from warmfront.diagnosis.lineage.usage import UsageLineage
from warmfront.diagnosis.pricing import Tariff, priced_miss
from warmfront.diagnosis.results import Cause, Diagnosis, Miss
from warmfront.diagnosis.thresholds import entry_tokens, slack_tokens


class Context:
    def __init__(self, excerpts: bool, limits: Limits) -> None:
        self.limits = limits
        self.bills = UsageLineage(limits.conversations)
        self.references = References(limits.conversations)
        self.blind_spots = BlindSpots(limits.scopes)
        self._excerpts = excerpts
        self._conversations = 0
        self._counting_servers: set[str] = set()

    def name_conversation(self, diagnosis: Diagnosis) -> str:
        """Name a new conversation after where or when it began."""
        if not diagnosis.conversation:
            self._conversations += 1
            where = f"{diagnosis.file}:{diagnosis.line}"
            when = f"{diagnosis.start_s or 0:.0f}-{self._conversations}"
            diagnosis.conversation = where if diagnosis.file else when
        return diagnosis.conversation

    def miss(self, facts: Facts, diagnosis: Diagnosis, loss: Loss, usage: Usage) -> Miss:
        miss = self.priced(loss, usage, facts.rules, facts.tariff, facts.prefill_s, diagnosis)
        in_system = miss.cause is Cause.SYSTEM_CHANGED and miss.path in ("system", "system.0.text")
        if in_system and (miss.offset or 0) < len(facts.billing_header):
            miss.fix = clients.ATTRIBUTION
        return miss

    def priced(
        self,
        loss: Loss,
        usage: Usage,
        rules: Rules,
        tariff: Tariff,
        prefill_s: float | None,
        diagnosis: Diagnosis,
    ) -> Miss:
        """The miss, with a fix that fits its server or its client."""
        miss = priced_miss(loss, usage, rules, tariff.rates(usage), prefill_s)
        if miss.fix is fixes.EVICTED_OR_ROUTED and diagnosis.server:
            miss.fix = fixes.for_eviction(diagnosis.server)
        miss.fix = clients.tailored(diagnosis.client, miss.cause, miss.fix)
        if not self._excerpts:
            miss.before = miss.after = None
        return miss

    def lacks_counts(self, facts: Facts, usage: Usage) -> bool:
        """Whether a bill is silent on the cache, for a prompt that is long enough to use it."""
        if facts.bill is None:
            return False
        if facts.rules.evicts:
            # vLLM and SGLang leave out a count of zero, so one count shows that they are on.
            if facts.bill.counts_cache:
                self._counting_servers.add(facts.tariff.platform)
            return facts.tariff.platform not in self._counting_servers
        return not (facts.bill.counts_cache or facts.omits_zero_counts) and is_long(facts, usage)

    def may_hide_miss(self, facts: Facts, sight: Sight, usage: Usage, name: str | None) -> bool:
        if not self.blind_spots.has_other_sights(facts.scope, sight):
            return False
        # An unnamed model's rules are a guess, and so is their slack.
        enough = usage.read_tokens + (sight is not Sight.BODY_WITHOUT_MODEL) * slack_tokens(
            facts.rules
        )
        if usage.prompt_tokens <= enough:
            return False
        start_s = facts.moment.start_s
        return self.blind_spots.may_hide_miss(facts.scope, sight, name, enough, start_s)


def is_long(facts: Facts, usage: Usage) -> bool:
    """Whether enough of a prompt went unread for a miss to hide in it."""
    return usage.prompt_tokens - usage.read_tokens >= entry_tokens(facts.rules)


def lacks_writes(facts: Facts) -> bool:
    """Whether a bill may leave a part of its prompt out. Claude's input count excludes writes."""
    if facts.bill is None or facts.bill.counts_writes or facts.rules.evicts:
        return False
    return facts.tariff.provider in (Provider.ANTHROPIC, Provider.BEDROCK)
