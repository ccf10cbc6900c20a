"""Hold sampling to a grammar, with llguidance."""

import re
from collections import Counter
from types import SimpleNamespace

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from warmfront.engine.base import Logits
from warmfront.server.chat.base import UnsupportedError
from warmfront.server.chat.vocabulary import Vocabulary

_CONTROL_PREFIX = b"\xff"
"""How llguidance tells a control token from text that spells it."""
_CLOSING_BYTES = b'}],"'
_ESCAPES = re.compile(rb"\\.", re.DOTALL)
_FILLING_BYTES = b"0a@:.-"
_LONGEST_ENDING_TOKENS = 2048


class Guide:
    """A vocabulary's index for llguidance. Slow to build, so one serves all replies."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        tokens = [vocabulary.token_bytes(token_id) for token_id in range(vocabulary.size)]
        controls = {*vocabulary.control_ids.values(), *vocabulary.stop_ids}
        for token_id in controls:
            tokens[token_id] = _CONTROL_PREFIX + tokens[token_id]
        source = _TokenSource(
            vocabulary=vocabulary,
            tokens=tokens,
            eos_token_id=min(vocabulary.stop_ids),
            bos_token_id=None,
            special_token_ids=sorted(controls),
        )
        self.tokenizer = LLTokenizer(
            TokenizerWrapper(source), eos_token=sorted(vocabulary.stop_ids)
        )
        self.vocabulary = vocabulary
        by_byte = {token[0]: at for at, token in enumerate(tokens) if len(token) == 1}
        self.closing_ids = [by_byte[byte] for byte in _CLOSING_BYTES if byte in by_byte]
        self.quote_id = by_byte[ord('"')]
        rest = sorted(by_byte, key=lambda byte: (byte not in _FILLING_BYTES, byte < ord("0"), byte))
        self.filling_ids = [by_byte[byte] for byte in rest]


class Constraint:
    """One reply's place in a grammar."""

    def __init__(self, guide: Guide, grammar: str, subject: str) -> None:
        self._guide = guide
        limits = LLParserLimits(verbose_errors=False)
        self._matcher = LLMatcher(guide.tokenizer, grammar, log_level=0, limits=limits)
        self._subject = subject
        self._in_string = self._escaping = False
        self._check()

    @property
    def satisfied(self) -> bool:
        return self._matcher.is_accepting()

    @property
    def exhausted(self) -> bool:
        """Whether nothing more can follow."""
        return self._matcher.is_stopped()

    def restrict(self, logits: Logits) -> None:
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        allowed = np.unpackbits(mask, count=len(logits), bitorder="little").view(bool)
        np.putmask(logits, ~allowed, -np.inf)

    def advance(self, token_id: int) -> None:
        self._matcher.consume_token(token_id)
        self._follow_strings(token_id)
        self._check()

    def try_text(self, text: str) -> bool:
        """Advance over text that was written before the grammar applied, if it fits."""
        ids = self._guide.vocabulary.encode([text])
        return self._matcher.try_consume_tokens(ids) == len(ids)

    def ending(self, tags: list[int]) -> list[int]:
        """Tokens that satisfy the grammar soon, chosen without the model. `tags` may be needed."""
        ids: list[int] = []
        uses: Counter[int] = Counter()
        while not self.satisfied and len(ids) < _LONGEST_ENDING_TOKENS:
            closers = [self._guide.quote_id] if self._in_string else self._guide.closing_ids + tags
            token_id = self._take_first(closers)
            if token_id is None:
                # Taking turns gets out of patterns such as `[a-z]+@`, which one letter never would.
                token_id = self._take_first(sorted(self._guide.filling_ids, key=uses.__getitem__))
            if token_id is None:
                break
            self._follow_strings(token_id)
            uses[token_id] += 1
            ids.append(token_id)
        return ids

    def _follow_strings(self, token_id: int) -> None:
        written = b"\\" * self._escaping + self._guide.vocabulary.token_bytes(token_id)
        unescaped = _ESCAPES.sub(b"", written)
        self._in_string ^= unescaped.count(b'"') % 2 == 1
        self._escaping = unescaped.endswith(b"\\")

    def _take_first(self, token_ids: list[int]) -> int | None:
        return next((each for each in token_ids if self._matcher.try_consume_tokens([each])), None)

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = self._matcher.get_error().strip().splitlines()[0]
            raise UnsupportedError(f"{self._subject}: this schema cannot be enforced: {reason}")


class _TokenSource(SimpleNamespace):
    def __call__(self, text: bytes) -> list[int]:
        vocabulary: Vocabulary = self.vocabulary
        return vocabulary.encode([text.decode(errors="replace")])
