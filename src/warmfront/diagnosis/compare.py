"""Two requests side by side: where they part, and what the second loses by it."""

from dataclasses import dataclass

from warmfront.apis.exchange import Exchange
from warmfront.cache.catalog import Catalog
from warmfront.cache.usage import Usage
from warmfront.cache.validation import rejections
from warmfront.diagnosis.change import Change
from warmfront.diagnosis.explain import Case
from warmfront.diagnosis.facts import Facts, Moment, prompt_of, read_facts, track
from warmfront.diagnosis.outline import outline
from warmfront.diagnosis.pricing import priced_miss
from warmfront.diagnosis.replay import Replay
from warmfront.diagnosis.results import Miss, Stretch
from warmfront.prompt.model import PromptError


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """Token figures are estimates unless the first exchange has a bill."""

    change: Change | None
    """The earliest difference, harmful or not. None if one prompt only extends the other."""
    miss: Miss | None
    """None if the second request reads all that it could."""
    first: Usage
    second: Usage
    """What each would be billed, sent one right after the other. The first's own bill counts."""
    first_rejections: tuple[str, ...]
    second_rejections: tuple[str, ...]
    """Markers that the API would refuse. All else here is worked out as if it did not."""
    outline: tuple[Stretch, ...]
    """Of the second request."""


def compare(first: Exchange, second: Exchange, catalog: Catalog | None = None) -> Comparison:
    """Take `second` as the sequel to `first`. A body that is no prompt raises `PromptError`."""
    replay, catalog = Replay(), catalog or Catalog()
    earlier, facts, first_rejections = _open(replay, first, catalog, 0.0)
    if earlier_bill := facts.usage:
        earlier.outcome = replay.mirror.settle(earlier.request, earlier_bill, earlier.rules)
    replay.commit(earlier)
    later, facts, second_rejections = _open(replay, second, catalog, 1.0)
    usage = later.outcome.usage
    loss = later.explain() or later.loss_as_sequel_to(earlier.request)
    change = loss.change if loss and loss.change else later.difference(earlier.request)
    stretches, miss = outline(later, loss.readable_tokens if loss else 0, change), None
    if loss is not None:
        miss = priced_miss(loss, usage, later.rules, facts.tariff.rates(usage))
        miss.outline = stretches
    return Comparison(
        change=change,
        miss=miss,
        first=earlier.outcome.usage,
        second=usage,
        first_rejections=first_rejections,
        second_rejections=second_rejections,
        outline=stretches,
    )


def _open(
    replay: Replay, exchange: Exchange, catalog: Catalog, at_s: float
) -> tuple[Case, Facts, tuple[str, ...]]:
    if (prompt := prompt_of(exchange)) is None:
        raise PromptError("there is no request body to compare")
    facts, _ = read_facts(exchange, Moment(at_s, at_s), catalog)
    request, rules = facts.request or track(facts, prompt, {}), facts.rules
    # The two are compared as one client's, whatever logs they came from.
    request.scope, request.given_conversation = ("", ""), None
    return replay.open(request, facts.body, rules), facts, tuple(rejections(prompt, rules))
