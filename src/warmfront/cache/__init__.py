"""The rules of a prompt cache: look up, commit, expire, and what it all costs. No I/O, no clock."""
