"""The log formats, a module for each."""
