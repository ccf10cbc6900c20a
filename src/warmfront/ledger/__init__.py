"""The ledger: every exchange that `serve`, `proxy` or a transport saw, diagnosed, in SQLite."""

from warmfront.ledger.reader import find_ledger, read_ledger
from warmfront.ledger.savings import Savings, read_savings

__all__ = ["Savings", "find_ledger", "read_ledger", "read_savings"]
