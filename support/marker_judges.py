"""Judges of a changed request that go by its JSON alone, with no help from warmfront's parsers."""

MARKERS = ("cache_control", "cachePoint", "prompt_cache_breakpoint")


def only_markers_added(before, after):
    """Key order counts, and so does the type of a number."""
    if isinstance(before, str) and isinstance(after, list):
        part = after[0] if len(after) == 1 else {}
        return len(part) == 3 and part.get("text") == before and list(part)[2] in MARKERS
    if isinstance(before, dict) and isinstance(after, dict):
        kept = [key for key in after if key in before or key not in MARKERS]
        return kept == list(before) and all(
            (key in MARKERS and value is None) or only_markers_added(value, after[key])
            for key, value in before.items()
        )
    if isinstance(before, list) and isinstance(after, list):
        left = list(before)
        for item in after:
            if left and only_markers_added(left[0], item):
                del left[0]
            elif not (isinstance(item, dict) and list(item) == ["cachePoint"]):
                return False
        return not left
    return type(before) is type(after) and before == after


def claude_would_take(body):
    """At most four markers, the longer lifetime first, and none where none may stand."""
    ordered = [body.get(name) for name in ("tools", "toolConfig", "system", "messages")]
    marked = [it for it in _objects(ordered) if it.get("cache_control") or "cachePoint" in it]
    markers = [each.get("cache_control") or each["cachePoint"] for each in marked]
    markers += [body["cache_control"]] if body.get("cache_control") else []
    ttls = [marker.get("ttl", "5m") for marker in markers]
    misplaced = any(
        block.get("type") in ("thinking", "redacted_thinking")
        or block.get("text") == ""
        or block.get("defer_loading")
        for block in marked
    )
    return len(markers) <= 4 and ttls == sorted(ttls) and not misplaced


def _objects(value):
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _objects(item)
