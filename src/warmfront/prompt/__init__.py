"""A request in any dialect, as ordered blocks, markers and prefix keys. No I/O."""
