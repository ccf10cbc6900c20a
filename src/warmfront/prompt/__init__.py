"""A request as ordered blocks, markers and prefix keys. It knows no wire format."""
