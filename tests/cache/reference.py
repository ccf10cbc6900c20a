"""Claude's cache, written the slow and obvious way. It shares no code with the product."""

import json
from itertools import pairwise

TTLS_S = {"5m": 300, "1h": 3600}
RUNS = ("tool_use", "tool_result")


def flatten(body, ttls_s=TTLS_S):
    """The blocks of a request as (what must match, tokens, kind, lifetime or None)."""
    raw = [("tools", tool) for tool in body.get("tools", [])]
    raw += [("system", block) for block in listed(body.get("system", []))]
    for message in body["messages"]:
        raw += [(message["role"], block) for block in listed(message["content"])]
    blocks = []
    for role, block in raw:
        bare = {key: value for key, value in block.items() if key != "cache_control"}
        if bare.get("text", "").startswith("x-anthropic-billing-header:"):
            continue
        marker = block.get("cache_control")
        settings = body.get("tool_choice") if role in ("user", "assistant") else None
        identity = json.dumps([body["model"], role, settings, bare])
        blocks.append([identity, tokens(bare), bare.get("type"), ttl_s(marker, ttls_s)])
    if "cache_control" in body:
        blocks[-1][3] = ttl_s(body["cache_control"], ttls_s)
    return blocks


def listed(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def ttl_s(marker, ttls_s):
    return None if marker is None else ttls_s[marker.get("ttl", "5m")]


def tokens(block):
    """A token a word, and a few for anything that is not plain text."""
    if block.get("type") == "text":
        return len(block["text"].split())
    inner = listed(block.get("content") or block.get("description") or [])
    return 10 + sum(map(tokens, inner))


class NaiveCache:
    def __init__(self, min_tokens=1024, lookback=20, runs=RUNS, ttls_s=TTLS_S):
        self.min_tokens, self.lookback, self.runs, self.ttls_s = min_tokens, lookback, runs, ttls_s
        self.entries = {}

    def send(self, body, start_s, visible_s):
        """Return (uncached, read, 5-minute write, 1-hour write)."""
        blocks = flatten(body, self.ttls_s)
        prefixes = [tuple(block[0] for block in blocks[: i + 1]) for i in range(len(blocks))]
        sizes = [sum(block[1] for block in blocks[: i + 1]) for i in range(len(blocks))]
        marked = [i for i, block in enumerate(blocks) if block[3]]
        hits = [
            i
            for i in range(len(blocks))
            if self.is_live(prefixes[i], start_s)
            and any(i <= m and self.positions(blocks[i : m + 1]) <= self.lookback for m in marked)
        ]
        hit = max(hits, default=-1)
        read = cached = sizes[hit] if hits else 0
        if hits:
            self.entries[prefixes[hit]]["used_s"] = start_s
        written = [0, 0]
        for i in (i for i in marked if sizes[i] >= self.min_tokens):
            if i > hit:
                written[blocks[i][3] > self.ttls_s["5m"]] += sizes[i] - cached
                cached = sizes[i]
            self.store(prefixes[i], blocks[i][3], start_s, visible_s, paid=i > hit)
        return sizes[-1] - cached, read, *written

    def is_live(self, prefix, now_s):
        entry = self.entries.get(prefix)
        return entry and entry["visible_s"] <= now_s < entry["used_s"] + entry["ttl_s"]

    def store(self, prefix, ttl, start_s, visible_s, paid):
        old = self.entries.get(prefix)
        if old and start_s < old["used_s"] + old["ttl_s"]:
            ttl = max(ttl, old["ttl_s"]) if paid else old["ttl_s"]
            visible_s = min(visible_s, old["visible_s"])
        self.entries[prefix] = {"ttl_s": ttl, "used_s": start_s, "visible_s": visible_s}

    def positions(self, blocks):
        kinds = [block[2] for block in blocks]
        return 1 + sum(kind not in self.runs or kind != last for last, kind in pairwise(kinds))
