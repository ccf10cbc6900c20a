"""`warmfront serve` and its engines."""
