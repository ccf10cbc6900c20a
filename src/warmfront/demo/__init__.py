"""A first look at prompt caching, on the real server."""
