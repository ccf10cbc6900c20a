"""Replay a log under each policy, against a model of the provider's cache."""
