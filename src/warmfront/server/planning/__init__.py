"""Turns checked requests into jobs."""
