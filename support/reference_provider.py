"""A provider that bills wire requests by the documented rules. It imports nothing of ours.

A text has four characters a token, unless `density` says more. A file or an image has the tokens
that its source names, as in `file_x_60000_tokens`.
"""

import json
import re

from support.reference_cache import CLAUDE, OPENAI, Reference, Target

# Plain input in USD a token, then the multiples for a read, a short write and a long write.
CLAUDE_PRICES, GPT_PRICES = (3e-6, 0.1, 1.25, 2.0), (4e-6, 0.1, 1.25, 2.5)
MARKERS = ("cache_control", "prompt_cache_breakpoint")


def blocks_of(body):
    """(role, text, lifetime) for each block, in any dialect that takes markers."""
    turns = body.get("messages") or body["input"]
    turns = [{"role": "user", "content": turns}] if isinstance(turns, str) else turns
    system = {"role": "system", "content": body.get("system") or body.get("instructions") or []}
    blocks = []
    for turn in [system, *turns]:
        parts = turn["content"]
        for part in [{"text": parts}] if isinstance(parts, str) else parts:
            if "cachePoint" not in part:
                text = part.get("text") or part.get("content") or part.get("name")
                text = text or json.dumps(part["source"])
                blocks.append((turn["role"], text, None))
            if marker := next(filter(None, map(part.get, ("cachePoint", *MARKERS))), None):
                blocks[-1] = (*blocks[-1][:2], _lifetime(marker))
        if marker := turn.get("cache_control"):
            blocks[-1] = (*blocks[-1][:2], _lifetime(marker))
    if marker := body.get("cache_control"):
        blocks[-1] = (*blocks[-1][:2], _lifetime(marker))
    return blocks


def _lifetime(marker):
    return "long" if marker.get("ttl") in ("1h", "12h") else "short"


class Provider:
    def __init__(self, density=1.0):
        self.now_s, self.cost_usd, self.density = 1_796_000_000.0, 0.0, density
        self.bills, self.bodies = [], []
        self._claude = Reference(Target("", "", "", CLAUDE, lookback=20))
        self._gpt = Reference(Target("", "", "", OPENAI, automatic=True))

    def forget(self):
        self._claude.entries.clear()

    def answer(self, path, key, raw):
        """The response's body."""
        body = json.loads(raw)
        model = body.get("model") or re.search(r"/model/([^/]+)", path)[1]
        blocks, claude = blocks_of(body), "claude" in model
        lifetimes = [ttl for *_, ttl in blocks if ttl]
        assert not claude or (len(lifetimes) <= 4 and lifetimes == sorted(lifetimes))
        sizes = [self._tokens(text) for _, text, _ in blocks]
        bill = (self._claude if claude else self._gpt).send(self.now_s, key, blocks, sizes)
        price, *multiples = CLAUDE_PRICES if claude else GPT_PRICES
        self.cost_usd += price * sum(n * m for n, m in zip(bill, (1, *multiples), strict=True))
        self.bills.append(bill)
        self.bodies = [*self.bodies[-9:], body]
        silent = body.get("max_tokens") == 0 or "prewarm" in body.get("prompt_cache_options", {})
        return _response(path, model, *bill, output=int(not silent))

    def _tokens(self, text):
        named = re.search(r"_(\d+)_tokens", text[:200])
        return int(named[1]) if named else int(len(text) / 4 * self.density)


def _response(path, model, plain, read, short, long, output):
    total, written = plain + read + short + long, short + long
    details = {"cached_tokens": read, "cache_write_tokens": written}
    if "/converse" in path:
        usage = {"inputTokens": plain, "outputTokens": output, "totalTokens": total + output}
        usage |= {"cacheReadInputTokens": read, "cacheWriteInputTokens": written}
        usage["cacheDetails"] = [{"ttl": "1h", "inputTokens": long}] * bool(long)
        return {"stopReason": "end_turn", "usage": usage}
    if path.endswith("/completions"):
        usage = {"prompt_tokens": total, "completion_tokens": 1, "prompt_tokens_details": details}
        return {"model": model, "choices": [{"finish_reason": "stop"}], "usage": usage}
    if path.endswith("/responses"):
        details["cache_write_tokens_details"] = {"ttl_30m_tokens": short, "ttl_12h_tokens": long}
        usage = {"input_tokens": total, "output_tokens": output, "input_tokens_details": details}
        return {"model": model, "status": "completed", "usage": usage}
    usage = {"input_tokens": plain, "output_tokens": output, "cache_read_input_tokens": read}
    usage["cache_creation_input_tokens"] = written
    usage["cache_creation"] = {
        "ephemeral_5m_input_tokens": short,
        "ephemeral_1h_input_tokens": long,
    }
    return {"type": "message", "model": model, "stop_reason": "end_turn", "usage": usage}
