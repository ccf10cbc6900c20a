"""Prefix keys: a SHA-256 chain over blocks, rooted in workspace and model."""

from hashlib import sha256

from warmfront.prompt.jsontext import encode
from warmfront.prompt.model import Prompt


def prefix_keys(prompt: Prompt, *, workspace: str = "", model: str | None = None) -> list[bytes]:
    """One key per block, covering everything that must match for that block to be reused.

    `model` stands in for the name in the request, for a server that has only one.
    """
    root = [workspace, prompt.model if model is None else model]
    key = sha256(b"warmfront-prefix-v1" + encode(root)).digest()
    settings = list(reversed(prompt.settings))
    keys = []
    for block in prompt.blocks:
        while settings and settings[-1].tier <= block.tier:
            setting = settings.pop()
            # Hashed with a tag, so that no setting can pass for a block's digest.
            tagged = sha256(b"setting" + encode([setting.name, setting.value])).digest()
            key = sha256(key + tagged).digest()
        key = sha256(key + block.digest).digest()
        keys.append(key)
    return keys
