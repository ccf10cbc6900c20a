"""Hold sampling to a grammar, with llguidance."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from types import SimpleNamespace

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from warmfront.chat.base import UnsupportedError
from warmfront.chat.grammar import LONGEST_SHORTEST_VALUE
from warmfront.chat.vocabulary import Vocabulary

_CONTROL_PREFIX = b"\xff"
"""How llguidance tells a control token from text that spells it."""
_CLOSING_BYTES = b'}])/,"'
_FILLING_BYTES = b"0a@:.-"
_LONGEST_ENDING_TOKENS = 2 * LONGEST_SHORTEST_VALUE
# JSON puts no end to a number, and past these lengths readers take it for infinity or refuse it.
_LONGEST_NUMBER = 24
_LONGEST_EXPONENT = 2

_DIGITS = b"0123456789"
_ESCAPES = re.compile(rb"\\.", re.DOTALL)
_OPEN_NUMBER = re.compile(rb"\d[\d.]*([eE][+-]?(?P<exponent>\d*))?\Z")


class TokenIndex:
    """A vocabulary's index for llguidance. Slow to build, so one serves all replies."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        tokens = [vocabulary.token_bytes(token_id) for token_id in range(vocabulary.size)]
        controls = sorted({*vocabulary.control_ids.values(), *vocabulary.stop_ids})
        for token_id in controls:
            tokens[token_id] = _CONTROL_PREFIX + tokens[token_id]
        self.control_ids = frozenset(controls)
        stop_ids = sorted(vocabulary.stop_ids)
        source = _TokenSource(
            vocabulary=vocabulary,
            tokens=tokens,
            eos_token_id=stop_ids[0],
            bos_token_id=None,
            special_token_ids=controls,
        )
        self.tokenizer = LLTokenizer(TokenizerWrapper(source), eos_token=stop_ids)
        self.leading_digits = np.array([len(each) - len(each.lstrip(_DIGITS)) for each in tokens])
        by_byte = {token[0]: at for at, token in enumerate(tokens) if len(token) == 1}
        self.closing_ids = [by_byte[byte] for byte in _CLOSING_BYTES]
        self.quote_id = by_byte[ord('"')]
        self.bare_text_id = by_byte[ord("\n")]
        """A line break. Three in a row fit no JSON and no framing, but only bare text."""
        order = sorted(
            by_byte, key=lambda byte: (byte not in _FILLING_BYTES, byte < ord("0"), byte)
        )
        self.filling_ids = [by_byte[byte] for byte in order]


class Constraint:
    """One reply's place in the grammars that it may still follow.

    Each grammar has a matcher of its own, since llguidance's lexer would commit to one of them
    at a shared `{`. They are keyed by the request field to blame for an error.
    """

    def __init__(self, index: TokenIndex, grammars: Mapping[str, str], *, all_json: bool) -> None:
        self._index, self._all_json = index, all_json
        limits = LLParserLimits(verbose_errors=False)
        self._matchers = {
            field: LLMatcher(index.tokenizer, grammar, log_level=0, limits=limits)
            for field, grammar in grammars.items()
        }
        self._in_string = False
        self._unfinished = b""
        """The escape or the number that the text ends in."""
        self._check()

    @property
    def satisfied(self) -> bool:
        return any(matcher.is_accepting() for matcher in self._matchers.values())

    @property
    def exhausted(self) -> bool:
        """Whether nothing more can follow."""
        return all(matcher.is_stopped() for matcher in self._matchers.values())

    def forced(self) -> list[int]:
        """The tokens that must come next."""
        first, *others = self._matchers.values()
        return [] if others else first.compute_ff_tokens()

    def allowed(self) -> NDArray[np.uint8]:
        """A bit for each token that may come next."""
        masks = [
            np.frombuffer(each.compute_bitmask(), np.uint8) for each in self._matchers.values()
        ]
        self._check()
        allowed: NDArray[np.uint8] = np.bitwise_or.reduce(masks)
        if number := _OPEN_NUMBER.match(self._unfinished):
            room = _LONGEST_NUMBER - len(number[0])
            if number["exponent"] is not None:
                room = _LONGEST_EXPONENT - len(number["exponent"])
            short = np.packbits(self._index.leading_digits <= max(room, 0), bitorder="little")
            short &= allowed[: len(short)]
            return short if short.any() else allowed
        return allowed

    def advance(self, token_id: int) -> bool:
        """Take a token if some grammar allows it."""
        matchers, is_bare = self._matchers.items(), self._in_bare_text()
        following = {field: each for field, each in matchers if each.try_consume_tokens([token_id])}
        if not following:
            return False
        self._matchers = following
        if is_bare or token_id in self._index.control_ids or "grammar" in following:
            self._in_string, self._unfinished = False, b""
            return True
        written = _ESCAPES.sub(b"", self._unfinished + self._index.vocabulary.token_bytes(token_id))
        self._in_string ^= written.count(b'"') % 2 == 1
        if self._in_string:
            self._unfinished = b"\\" if written.endswith(b"\\") else b""
        else:
            self._unfinished = number[0] if (number := _OPEN_NUMBER.search(written)) else b""
        return True

    def ending(self, tags: list[int], text_closer: list[int]) -> Iterator[int]:
        """Take tokens that satisfy a grammar soon, without the model. `tags` may be needed."""
        uses: Counter[int] = Counter()
        tags = tags + text_closer[:1]  # It ends a number too.
        while not self.satisfied and uses.total() < _LONGEST_ENDING_TOKENS:
            if self._in_bare_text() and (taken := list(filter(self.advance, text_closer))):
                uses.update(taken)
                yield from taken
                continue
            closers = [self._index.quote_id] if self._in_string else self._index.closing_ids + tags
            token_id = next(filter(self.advance, closers), None)
            if token_id is None:
                # Taking turns gets out of patterns such as `[a-z]+@`. One letter never would.
                fillers = sorted(self._index.filling_ids, key=uses.__getitem__)
                token_id = next(filter(self.advance, fillers), None)
            if token_id is None:
                break
            uses[token_id] += 1
            yield token_id

    def _in_bare_text(self) -> bool:
        breaks = [self._index.bare_text_id] * 3
        matchers = () if self._all_json else self._matchers.values()
        return any(matcher.validate_tokens(breaks) == len(breaks) for matcher in matchers)

    def _check(self) -> None:
        for field, matcher in self._matchers.items():
            if matcher.is_error():
                reason = matcher.get_error().strip().splitlines()[0]
                what = "grammar" if field == "grammar" else "schema"
                raise UnsupportedError(f"{field}: this {what} cannot be enforced: {reason}")


class _TokenSource(SimpleNamespace):
    def __call__(self, text: bytes) -> list[int]:
        vocabulary: Vocabulary = self.vocabulary
        return vocabulary.encode([text.decode(errors="replace")])
