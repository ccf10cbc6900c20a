"""Whole jobs over HTTP, against other servers."""
