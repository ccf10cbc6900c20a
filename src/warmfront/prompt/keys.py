"""Prefix keys: a SHA-256 chain over blocks, rooted in provider, workspace and model."""

from collections.abc import Sequence
from hashlib import sha256

from warmfront.prompt.jsontext import encode
from warmfront.prompt.model import Prompt


def key_root(provider: str, workspace: str, model_identity: str) -> tuple[str, ...]:
    """Who shares a cache: requests with equal roots, and no others.

    `provider` is empty where there is only one, or where the workspace's name already covers it.
    """
    return (workspace, model_identity, provider) if provider else (workspace, model_identity)


def prefix_keys(prompt: Prompt, root: Sequence[str], known: Sequence[bytes] = ()) -> list[bytes]:
    """One key per block, covering everything that must match for that block to be reused.

    `known` are the first keys, where an earlier request with the same start has given them already.
    """
    keys = list(known)
    settings = list(reversed(prompt.settings))
    if keys:
        key, tier = keys[-1], prompt.blocks[len(keys) - 1].tier
        settings = [setting for setting in settings if setting.tier > tier]
    else:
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
