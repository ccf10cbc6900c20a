"""Token counts without a tokenizer. They serve only until a bill gives the real figure."""

from typing import Any

_BYTES_PER_TOKEN = 4
_FRAME_BYTES = 34
"""What encoding adds to a text block: its tier, role and field names."""
_MEDIA_KINDS = frozenset({"image", "audio", "video", "file"})
_MEDIA_TOKENS = 1500
"""Providers scale an image down, so its bytes say little about its tokens."""
_FILE_BYTES_PER_TOKEN = 40


def estimate_block(kind: str, content: dict[str, Any], size_bytes: int) -> int:
    """The tokens of a block whose JSON takes `size_bytes`."""
    if kind == "text":
        return _of_text(size_bytes)
    if kind == "image":
        return min(_MEDIA_TOKENS, _of_text(size_bytes))
    if kind in _MEDIA_KINDS or (kind == "document" and _is_binary(content)):
        return max(_MEDIA_TOKENS, size_bytes // _FILE_BYTES_PER_TOKEN)
    if kind == "tool_result" and isinstance(children := content.get("content"), list):
        for child in children:
            if (media_bytes := _media_bytes(child)) > _MEDIA_TOKENS * _BYTES_PER_TOKEN:
                size_bytes -= media_bytes - _MEDIA_TOKENS * _BYTES_PER_TOKEN
    return _of_text(size_bytes)


def media_kinds(kind: str, content: dict[str, Any]) -> list[str]:
    """`image` or `file` for each thing in a block whose bytes say little about its tokens."""
    if kind == "image":
        return ["image"]
    if kind in _MEDIA_KINDS or (kind == "document" and _is_binary(content)):
        return ["file"]
    children = content.get("content") if kind == "tool_result" else None
    kinds = []
    for child in children if isinstance(children, list) else ():
        if isinstance(child, dict) and "text" not in child:
            # Converse puts a child under the name of its kind, where Messages gives it a type.
            name = str(child.get("type") or next(iter(child), ""))
            inner = child.get(name)
            kinds += media_kinds(name, inner if isinstance(inner, dict) else child)
    return kinds


def _of_text(size_bytes: int) -> int:
    return max(1, (size_bytes - _FRAME_BYTES) // _BYTES_PER_TOKEN)


def _is_binary(document: dict[str, Any]) -> bool:
    source = document.get("source")
    if not isinstance(source, dict):
        return False
    return source.get("type") in ("base64", "url", "file") or document.get("format") == "pdf"


def _media_bytes(child: object) -> int:
    """The length of an image's or a PDF's encoded data, in a Messages or Converse tool result."""
    if not isinstance(child, dict):
        return 0
    holder = child.get("image", child)
    source = holder.get("source") if isinstance(holder, dict) else None
    if not isinstance(source, dict) or source.get("type") == "text":
        return 0
    data = source.get("data") or source.get("bytes")
    return len(data) if isinstance(data, str) else 0
