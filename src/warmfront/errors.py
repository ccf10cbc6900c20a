"""The error that every command reports without a traceback."""


class InputError(Exception):
    """Something the user gave cannot be used. The message says what, and what to do next."""
