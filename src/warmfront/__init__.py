"""Prompt caching for LLMs: a caching server, a gateway, and a report on every miss."""
