"""Readers of logs and of responses, and the ledger."""
