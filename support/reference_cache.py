"""Random traffic in every dialect, and the slow, obvious cache. It imports nothing of ours.

A prompt is a list of (role, text, lifetime) with the system text first, where a lifetime is None,
"short" or "long". A text has four characters a token.
"""

from typing import NamedTuple

CLOSING_TOKENS = 3


class Target(NamedTuple):
    dialect: str
    path: str
    model: str
    ttls_s: dict
    lookback: int = 10**6
    min_tokens: int = 1024
    automatic: bool = False
    step_tokens: int = 0


CLAUDE, OPENAI = {"short": 300, "long": 3600}, {"short": 1800, "long": 43_200}
SONNET = "claude-sonnet-4-6"
TARGETS = [
    Target("messages", "/v1/messages", SONNET, CLAUDE, 20),
    Target("converse", f"/model/anthropic.{SONNET}/converse", f"anthropic.{SONNET}", CLAUDE, 20),
    Target("chat", "/v1/chat/completions", "gpt-5.6", OPENAI, automatic=True),
    Target("responses", "/v1/responses", "gpt-5.6", OPENAI, automatic=True),
    Target("chat", "/v1/chat/completions", "gpt-4.1", OPENAI, automatic=True, step_tokens=128),
    Target("responses", "/v1/responses", "gpt-4.1", OPENAI, automatic=True, step_tokens=128),
    Target(
        "gemini",
        "/v1beta/models/gemini-2.5-flash:generateContent",
        "gemini-2.5-flash",
        CLAUDE,
        min_tokens=2048,
        automatic=True,
        step_tokens=1,
    ),
]


def traffic(rng, target, count):
    """(seconds, workspace, prompt). Few distinct texts, so that prefixes often recur."""
    now_s, turns = 0, []
    for _ in range(count):
        turns = turns[: rng.choice([len(turns)] * 3 + [rng.randrange(len(turns) + 1)])][:40]
        for _ in range(rng.choice([0, 1, 2, 2, 24]) or not turns):
            letter = rng.choice("aab")
            turns.append(
                (("user", "assistant")[len(turns) % 2], letter * (400 if letter == "a" else 1236))
            )
        blocks = [("system", rng.choice("sssst") * 3000), *turns]
        markable = [at for at, (role, _) in enumerate(blocks) if role != "assistant"]
        places = {*rng.sample(markable, rng.randrange(3)), *markable[-1:] * rng.randrange(2)}
        places = [] if target.step_tokens else sorted(places)
        longs = rng.randrange(len(places) + 1)
        lifetimes = {at: "long" if order < longs else "short" for order, at in enumerate(places)}
        short_s, long_s = target.ttls_s.values()
        now_s += rng.choice([1, 1, 1, 60, short_s // 2, short_s - 1, short_s, long_s - 1, long_s])
        yield (
            now_s,
            rng.choice("xxxy"),
            [(*each, lifetimes.get(at)) for at, each in enumerate(blocks)],
        )


def body_of(target, prompt):
    system, *turns = [
        (role, parts_of(target.dialect, role, text, ttl)) for role, text, ttl in prompt
    ]
    messages = [{"role": role, "content": parts} for role, parts in turns]
    if target.dialect == "gemini":
        contents = [
            {"role": role.replace("assistant", "model"), "parts": parts} for role, parts in turns
        ]
        return {"systemInstruction": {"parts": system[1]}, "contents": contents}
    if target.dialect == "converse":
        return {"system": system[1], "messages": messages}
    if target.dialect == "messages":
        return {"model": target.model, "max_tokens": 1, "system": system[1], "messages": messages}
    name = "messages" if target.dialect == "chat" else "input"
    return {"model": target.model, name: [{"role": "system", "content": system[1]}, *messages]}


def parts_of(dialect, role, text, ttl):
    hour = {"ttl": "1h"} if ttl == "long" else {}
    if dialect in ("converse", "gemini"):
        return [{"text": text}, *[{"cachePoint": {"type": "default", **hour}}] * bool(ttl)]
    part = {"type": "text", "text": text}
    if dialect == "responses":
        part["type"] = "output_text" if role == "assistant" else "input_text"
    if ttl and dialect == "messages":
        part["cache_control"] = {"type": "ephemeral", **hour}
    elif ttl:
        part["prompt_cache_breakpoint"] = {"mode": "explicit", "ttl": "12h" if hour else "30m"}
    return [part]


class Reference:
    def __init__(self, target):
        self.target, self.entries = target, {}

    def send(self, now_s, workspace, prompt, sizes):
        """(uncached, read, short write, long write). `sizes` are each block's tokens."""
        target, blocks = self.target, range(len(prompt))
        names = [(workspace, *(each[:2] for each in prompt[: at + 1])) for at in blocks]
        ends, total = [sum(sizes[: at + 1]) for at in blocks], sum(sizes) + CLOSING_TOKENS
        marks = {at: ttl for at, (_, _, ttl) in enumerate(prompt) if ttl}
        if target.automatic:
            marks.setdefault(blocks[-1], "short")
        if target.step_tokens:
            marks = dict.fromkeys(blocks, "short")
        live = {at for at in blocks if now_s < sum(self.entries.get(names[at], (0, 0)))}
        hit = max(
            (at for at in live if any(0 <= m - at < target.lookback for m in marks)), default=-1
        )
        read = cached = ends[hit] if hit >= 0 else 0
        if hit >= 0:
            self.entries[names[hit]] = now_s, self.entries[names[hit]][1]
        written = {"short": 0, "long": 0}
        for at, ttl in marks.items():
            if ends[at] < target.min_tokens:
                continue
            ttl_s = target.ttls_s[ttl]
            if at in live:
                old_s = self.entries[names[at]][1]
                ttl_s = max(ttl_s, old_s) if at > hit else old_s
            self.entries[names[at]] = now_s, ttl_s
            if at > hit:
                written[ttl], cached = written[ttl] + ends[at] - cached, ends[at]
        if not target.step_tokens:
            return total - cached, read, *written.values()
        read = min(read, total - 32) // target.step_tokens * target.step_tokens
        read = read if read >= target.min_tokens else 0
        return total - read, read, 0, 0
