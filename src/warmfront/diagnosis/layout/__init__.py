"""Which parts of a kind of prompt repeat, and whether they stand before those that change."""
