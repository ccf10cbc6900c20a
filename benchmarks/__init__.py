"""Measurements. Each target is a ratio within one run."""
