"""Which workspace an API key belongs to."""

from collections.abc import Callable
from hashlib import sha256
from pathlib import Path

from warmfront.errors import InputError
from warmfront.server.service import KeyGroups


def read_keys(path: Path) -> KeyGroups:
    """Read lines of `KEY` or `KEY WORKSPACE`. No message quotes a key."""
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    groups: dict[bytes, str | None] = {}
    for number, line in enumerate(lines, 1):
        words = line.replace("\t", " ").partition(" #")[0].split()
        if not words or words[0].startswith("#"):
            continue
        if len(words) > 2 or not all(map(_is_plain, words)) or not words[0].isascii():
            raise InputError(
                f"{path}:{number}: expected KEY, or KEY and WORKSPACE with a space between them, "
                "and no quotes, brackets, commas or semicolons"
            )
        workspace = words[1] if len(words) == 2 else None
        if groups.setdefault(_digest(words[0]), workspace) != workspace:
            raise InputError(
                f"{path}:{number}: this key is in another workspace on an earlier line"
            )
    if not groups:
        raise InputError(f"{path} holds no key. Write one a line: KEY, or KEY WORKSPACE.")
    return groups


class Workspaces:
    def __init__(self, groups: KeyGroups | None, own_workspace: Callable[[str], str]) -> None:
        """Without `groups` every key is allowed. `own_workspace` names one without revealing it."""
        self._groups = groups
        self._own_workspace = own_workspace

    def of(self, key: str) -> str | None:
        """None for a key that is not allowed."""
        if self._groups is None:
            return self._own_workspace(key)
        # Looking up digests takes a time that says nothing of how much of a key was right.
        if (digest := _digest(key)) not in self._groups:
            return None
        return self._groups[digest] or self._own_workspace(key)


def _is_plain(word: str) -> bool:
    return word.isprintable() and not set(word) & set("\"',;[]{}")


def _digest(key: str) -> bytes:
    return sha256(key.encode()).digest()
