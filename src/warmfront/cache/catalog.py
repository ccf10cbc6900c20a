"""From a model's name to its rules and prices."""

from warmfront.cache.prices import PriceBook
from warmfront.cache.rules import RuleBook, Rules


class Catalog:
    """The listed models, and a user's own. `names.identity` says which names are one model."""

    def __init__(self, rules: RuleBook | Rules | None = None, prices: PriceBook | None = None):
        """Fixed `Rules` apply to every name, as on a server that has one model."""
        self._rules = rules or RuleBook()
        self.rule_book = self._rules if isinstance(self._rules, RuleBook) else RuleBook()
        self.prices = prices or PriceBook()
        self.rates = self.prices.rates

    def rules(self, provider: str, model: str) -> Rules:
        book = self._rules
        return book if isinstance(book, Rules) else book.rules_for(provider, model)

    def has_own_rules(self, model: str) -> bool:
        """Whether the user has described the model."""
        return isinstance(self._rules, Rules) or bool(self._rules.overrides_for(model))
