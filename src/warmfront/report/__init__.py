"""Totals and findings of diagnosed exchanges, for a terminal, JSON or a page."""
