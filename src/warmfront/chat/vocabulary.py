"""A model's tokenizer, arranged so that text can never become a control token."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from warmfront.engine.images import image_ids
from warmfront.models.model import Model
from warmfront.models.tokenizer import TextTokenizer, load_tokenizer
from warmfront.prompt import jsontext
from warmfront.prompt.jsontext import Json


class ImageRun(NamedTuple):
    """Some of an image's tokens."""

    digest: str
    start: int
    stop: int


Piece = str | int | ImageRun
"""Text, the id of a control token, or part of an image."""
TextEncoder = Callable[[str], list[int]]

_SPACE_MARK = "\u2581"
_BARRED = re.compile("[|\uff5c]")
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_VISIBLE_BYTES = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF_LETTER = {chr(byte): byte for byte in _VISIBLE_BYTES} | {
    chr(256 + rank): byte for rank, byte in enumerate(sorted({*range(256)} - {*_VISIBLE_BYTES}))
}


class Vocabulary:
    def __init__(self, model: Model, borrowed: TextEncoder | None = None) -> None:
        """`borrowed` encodes text in place of the model's `tokenizer_json`."""
        self._borrowed = borrowed
        spec = jsontext.decode(model.tokenizer_json) | {"padding": None, "truncation": None}
        added = spec.get("added_tokens") or []
        controls = [token for token in added if _is_control(token)]
        self.stop_ids = model.stop_token_ids
        self.control_ids = {token["content"]: token["id"] for token in controls}
        self.special_ids = frozenset(
            token["id"]
            for token in controls
            if token["special"] or _BARRED.search(token["content"])
        )
        """Control tokens that a reply's text leaves out. GGUF files do not flag all of them."""
        self.eats_space_before = {token["id"] for token in controls if token.get("lstrip")}
        self._eats_space_after = {token["id"] for token in controls if token.get("rstrip")}
        self._added_text = {token["id"]: token["content"] for token in added}
        unknown = spec["model"].get("unk_token")
        self._untypable = {id_ for text, id_ in self.control_ids.items() if text != unknown}
        longest_first = sorted(self.control_ids, key=len, reverse=True)
        self._control = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._byte_level = b'"ByteLevel"' in jsontext.encode(spec.get("decoder"))

        for token in controls:
            token["special"] = True  # Only these can be switched off for a call.
        self._opening = _compile(spec)
        steps = {name: spec.get(name) for name in ("normalizer", "pre_tokenizer")}
        bare_steps = _without_prefix_space(steps)
        self.prepends_space = bare_steps != steps
        self._continuing = _compile(spec | bare_steps) if self.prepends_space else self._opening
        prepends = self.prepends_space and self._prepends_after_control(spec)
        self._after_control = self._opening if prepends else self._continuing
        tokens = self._opening.tokenizer.get_vocab()
        self.size = max(tokens.values()) + 1
        self.longest_token_chars = max(map(len, tokens))
        bos_id = self.control_ids.get(model.template_tokens.get("bos_token", ""))
        probe = self._opening.tokenizer.encode("a", add_special_tokens=True).ids[:1]
        self.bos_ids = (
            [bos_id] if bos_id is not None and (model.adds_bos or probe == [bos_id]) else []
        )
        """What the tokenizer itself puts before a text."""

    def parse(self, framing: str) -> list[Piece]:
        """Find the control tokens in text that the template wrote. Never for a user's text."""
        parts = self._control.split(framing)
        return [self.control_ids[part] if at % 2 else part for at, part in enumerate(parts) if part]

    def encode(self, pieces: Sequence[Piece], before: Piece | None = "") -> list[int]:
        """The ids of pieces that follow the piece `before`, or that start the prompt if None."""
        ids: list[int] = []
        joined = list(_join_text(pieces))
        for at, piece in enumerate(joined, 1):
            if isinstance(piece, int):
                ids.append(piece)
            elif isinstance(piece, ImageRun):
                ids += image_ids(*piece)
            else:
                text = piece.lstrip() if before in self._eats_space_after else piece
                if at < len(joined) and joined[at] in self.eats_space_before:
                    text = text.rstrip()
                ids += self._encode_text(well_formed(text), before)
            before = piece
        return ids

    def encode_raw(self, text: str, *, add_bos: bool) -> list[int]:
        """For a client that writes the whole prompt itself, control tokens included."""
        ids = self.encode(self.parse(text), None)
        return self.bos_ids + ids if add_bos and ids[:1] != self.bos_ids else ids

    def decode(self, ids: Sequence[int]) -> str:
        return b"".join(map(self.token_bytes, ids)).decode(errors="replace")

    def token_bytes(self, token_id: int) -> bytes:
        """What a token adds to a text: not always whole characters."""
        if token_id in self._added_text:
            return str(self._added_text[token_id]).replace(_SPACE_MARK * 2, "  ").encode()
        token = self._opening.tokenizer.id_to_token(token_id) or ""
        if self._byte_level:
            return bytes(_BYTE_OF_LETTER[letter] for letter in token if letter in _BYTE_OF_LETTER)
        if byte := _BYTE_TOKEN.fullmatch(token):
            return bytes.fromhex(byte[1])
        return token.replace(_SPACE_MARK, " ").encode()

    def _encode_text(self, text: str, before: Piece | None) -> list[int]:
        if isinstance(before, str):
            tokenizer = self._continuing
        else:
            tokenizer = self._opening if before is None else self._after_control
        ids = (self._borrowed or tokenizer.ids)(text)
        if self._untypable.isdisjoint(ids):
            return ids
        # Some vocabularies reach a control token by ordinary merges too.
        return [spelt for id_ in ids for spelt in self._spell(id_)]

    def _spell(self, token_id: int) -> list[int]:
        if token_id not in self._untypable:
            return [token_id]
        letters = self._added_text[token_id]
        return [id_ for letter in letters for id_ in self._continuing.ids(letter)]

    def _prepends_after_control(self, spec: dict[str, Any]) -> bool:
        control = next(iter(self.control_ids), "")
        tokenizer = load_tokenizer(jsontext.encode(spec).decode())
        after_control = tokenizer.encode(f"{control}a", add_special_tokens=False).ids[1:]
        return bool(after_control == self._opening.ids("a"))


def well_formed(text: str) -> str:
    """Replace lone surrogates, which JSON allows and UTF-8 does not."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _is_control(token: dict[str, Any]) -> bool:
    """Runs of whitespace and single letters are also added to vocabularies, as plain text."""
    return bool(token["special"]) or len(token["content"].replace(_SPACE_MARK, " ").strip()) > 1


def _compile(spec: dict[str, Any]) -> TextTokenizer:
    return TextTokenizer(jsontext.encode(spec).decode())


def _without_prefix_space(step: Json) -> Json:
    """The same steps for text in mid-stretch, where SentencePiece's leading space is wrong."""
    if isinstance(step, list):
        return [kept for each in step if (kept := _without_prefix_space(each)) is not None]
    if not isinstance(step, dict):
        return step
    if step.get("type") == "Prepend":
        return None
    if step.get("type") == "Metaspace":
        rest = {key: value for key, value in step.items() if key != "add_prefix_space"}
        return rest | {"prepend_scheme": "never"}
    if step.get("add_prefix_space"):
        return step | {"add_prefix_space": False}
    return {key: _without_prefix_space(value) for key, value in step.items()}


def _join_text(pieces: Sequence[Piece]) -> Iterator[Piece]:
    for kind, run in groupby(pieces, type):
        if kind is not str:
            yield from run
        elif text := "".join(map(str, run)):
            yield text
