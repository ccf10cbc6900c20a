"""Watches live traffic: recording, log lines, metrics and alerts."""

from warmfront.diagnosis.mirror import LiveEntry
from warmfront.monitor.cache_view import CacheView, Prefill
from warmfront.monitor.recorder import Monitor

__all__ = ["CacheView", "LiveEntry", "Monitor", "Prefill"]
