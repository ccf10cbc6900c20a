"""The ledger: every exchange that `serve`, `proxy` or a transport saw, diagnosed, in SQLite."""

from warmfront.ledger.reader import find_ledger, read_ledger

__all__ = ["find_ledger", "read_ledger"]
