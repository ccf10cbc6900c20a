"""A state folder's secret and admin key, and the names that an operator gives to API keys."""

import logging
import os
import re
import secrets
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from tempfile import NamedTemporaryFile

from warmfront.errors import InputError

SECRET_VARIABLE = "WARMFRONT_SECRET"
ADMIN_KEY_VARIABLE = "WARMFRONT_ADMIN_KEY"
_MIN_LENGTH = 16
_NAME_LINE = re.compile(r"([0-9a-f]{16}|[0-9a-f]{64})\s+(\w[\w .@/#-]{0,63})")
_COMMENT = re.compile(r"^\s*#.*|\s#(?:\s.*)?$")

_log = logging.getLogger(__name__)


def from_environment(variable: str) -> str | None:
    key = os.environ.get(variable, "").strip()
    if key and not (len(key) >= _MIN_LENGTH and key.isascii() and key.isprintable()):
        raise InputError(
            f"{variable} must be at least {_MIN_LENGTH} ASCII characters. "
            "`openssl rand -hex 32` makes one."
        )
    return key or None


def from_file(file: Path) -> str:
    """The key in a private file, which is made on first use. Failing that, a key for this run."""
    fresh = secrets.token_hex(32)
    try:
        if not file.exists():
            _create(file, fresh)
        key = file.read_text("utf-8-sig").strip()
        if len(key) < _MIN_LENGTH:
            raise ValueError(f"it holds fewer than {_MIN_LENGTH} characters")
    except (OSError, ValueError) as error:
        _log.warning("Cannot use %s (%s), so a random key stands in for this run.", file, error)
        return fresh
    return key


def fingerprint(credential: str) -> str:
    return sha256(credential.encode(errors="surrogatepass")).hexdigest()


def read_workspace_names(file: Path) -> dict[str, str]:
    """By a workspace's digest or its key's fingerprint. No error quotes what may be a key."""
    try:
        lines = file.read_text("utf-8-sig", errors="replace").splitlines()
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from error
    names: dict[str, str] = {}
    comments: dict[str, str] = {}
    for number, line in enumerate(lines, 1):
        # A name may hold a `#`, as in "Squad #1". One with a space after it starts a comment.
        if not (line := _COMMENT.sub("", line).strip()):
            continue
        if not (match := _NAME_LINE.fullmatch(line)):
            raise InputError(
                f"{file}:{number}: expected a workspace's id as the console shows it, or its key's "
                "SHA-256, and then a name of up to 64 letters, digits, spaces and . @ / # _ -"
            )
        if names.setdefault(match[1], match[2]) != match[2]:
            raise InputError(f"{file}:{number}: this workspace has another name on an earlier line")
        # "Squad # 1" and "Squad # 2" must not become one workspace, whose keys see each other.
        comment = lines[number - 1].partition(line)[2].strip(" \t#")
        if comments.setdefault(match[2], comment) != comment and comment.isdigit():
            raise InputError(
                f"{file}:{number}: `# ` starts a comment. Write a number as #{comment}"
            )
    return names


def _create(file: Path, key: str) -> None:
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with NamedTemporaryFile("w", dir=file.parent, prefix=f".{file.name}-") as draft:
        draft.write(f"{key}\n")
        draft.flush()
        os.fsync(draft.fileno())
        # A link appears whole and replaces nothing, so processes that start together agree.
        with suppress(FileExistsError):
            os.link(draft.name, file)
