"""Prefix keys: a SHA-256 chain over blocks, rooted in workspace and model."""

from collections.abc import Sequence
from hashlib import sha256

from warmfront.prompt.jsontext import encode
from warmfront.prompt.model import Prompt


def prefix_keys(
    prompt: Prompt, *, workspace: str = "", model: str | None = None, known: Sequence[bytes] = ()
) -> list[bytes]:
    """One key per block, covering everything that must match for that block to be reused.

    `model` stands in for the name in the request, for a server that has only one. `known` are the
    first keys, where an earlier request with the same start has given them already.
    """
    keys = list(known)
    settings = list(reversed(prompt.settings))
    if keys:
        key, tier = keys[-1], prompt.blocks[len(keys) - 1].tier
        settings = [setting for setting in settings if setting.tier > tier]
    else:
        root = [workspace, prompt.model if model is None else model]
        key = sha256(b"warmfront-prefix-v1" + encode(root)).digest()
    for block in prompt.blocks[len(keys) :]:
        while settings and settings[-1].tier <= block.tier:
            setting = settings.pop()
            # Hashed with a tag, so that no setting can pass for a block's digest.
            tagged = sha256(b"setting" + encode([setting.name, setting.value])).digest()
            key = sha256(key + tagged).digest()
        key = sha256(key + block.digest).digest()
        keys.append(key)
    return keys
