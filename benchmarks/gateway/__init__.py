"""The proxy, `run` and the transports."""
