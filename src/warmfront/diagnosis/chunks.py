"""Cuts text where its content says, so that a text gives the same pieces wherever it stands."""

import re

LEAST_BYTES = 32
# After the least length a piece runs to the next of a few bytes, which between them turn up every
# few dozen bytes of prose, code or any script in UTF-8. Two cuttings of one text that start apart
# soon stop at the same byte, and agree from there on.
_PIECE = re.compile(rb"(?s).{1,%d}[^\n.bw7\x82\xa2\xbb]{0,480}" % LEAST_BYTES)


def pieces(text: bytes) -> list[bytes]:
    """They join up to the text."""
    return _PIECE.findall(text)


def utf8(text: str) -> bytes:
    return text.encode(errors="replace")
