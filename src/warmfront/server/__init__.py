"""The Messages API on an open model, with a real prompt cache."""
