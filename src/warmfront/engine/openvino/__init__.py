"""The default engine, on the CPU."""
