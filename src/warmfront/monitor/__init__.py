"""Watches live traffic: the ledger, log lines, metrics, alerts and the console's data."""

from warmfront.diagnosis.mirror import LiveEntry
from warmfront.monitor.live import CacheView
from warmfront.monitor.recorder import Monitor

__all__ = ["CacheView", "LiveEntry", "Monitor"]
