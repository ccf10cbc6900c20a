"""Random mixes of applications, subagents, forks, retries and faults, each with a known answer."""

import random

from tests.diagnosis.traffic import (
    HOUR_MARKER,
    MARKER,
    Chat,
    Log,
    assistant,
    text,
    tools,
    user,
    words,
)


def stamp(chat, rng):
    now = f"Now: 2026-12-01T09:{rng.randrange(60):02}:{rng.randrange(60):02}.{rng.randrange(999)}"
    chat.system[-1]["text"] = f"{now}\n" + chat.system[-1]["text"].split("\n")[-1]
    return "system_changed", "system."


def add_space(chat, rng):
    chat.system[-1]["text"] += " "
    return "system_changed", "system."


def replace_system(chat, rng):
    chat.system[-1]["text"] = words(2200, rng.random())
    return "system_changed", "system."


def hoist_note(chat, rng):
    chat.system.insert(0, text(words(30, rng.random())))
    return "system_changed", "system.0"


def reorder_tools(chat, rng):
    chat.fields["tools"].append(chat.fields["tools"].pop(0))
    return "tools_changed", "tools.0"


def add_tool(chat, rng):
    count = len(chat.fields["tools"])
    chat.fields["tools"].append({**tools(1, rng.random())[0], "name": f"new_{rng.random()}"})
    return "tools_changed", f"tools.{count}"


def switch_model(chat, rng):
    chat.fields["model"] = f"claude-sonnet-4-6-{rng.randrange(10**6)}"
    return "model_changed", "model"


def force_tool(chat, rng):
    chat.fields["tool_choice"] = {"type": "tool", "name": str(rng.random())}
    return "settings_changed", "tool_choice"


def cut_result(chat, rng):
    results = [
        (at, message["content"][0])
        for at, message in enumerate(chat.messages)
        if len(message["content"][0].get("content", "")) > 100
    ]
    if not results:
        return None
    at, block = rng.choice(results)
    block["content"] = rng.choice([block["content"][:80], "[cleared]"])
    return "messages_changed", f"messages.{at}.content.0"


def slide_window(chat, rng):
    if len(chat.messages) < 3:
        return None
    del chat.messages[:2]
    return "messages_changed", "messages.0"


FAULTS = [
    stamp,
    add_space,
    replace_system,
    hoist_note,
    reorder_tools,
    add_tool,
    switch_model,
    cut_result,
    slide_window,
    force_tool,
]


class World:
    def __init__(self, seed, wire, **modes):
        self.rng = rng = random.Random(seed)
        self.log = Log(wire, **modes)
        self.marker = rng.choice([MARKER, HOUR_MARKER])
        self.faults = FAULTS[:-1] if wire in ("chat", "responses", "gemini") else FAULTS
        self.widths = [1, 1, 5 if wire in ("invoke", "converse") else 25]
        systems = [words(rng.randrange(2200, 3000), (seed, n)) for n in range(2)]
        # The third shares its tools with the first, and the fourth its system prompt.
        self.apps = [
            (systems[0], tools(3, "a")),
            (systems[1], tools(4, "b")),
            (words(2300, (seed, "third")), tools(3, "a")),
            (systems[0], tools(2, "a")),
        ]
        self.last = {}

    def step(self, fault_rate):
        """Send one request. Return its diagnosis, the one before it, and the fault put in."""
        rng, name = self.rng, f"c{len(self.log.diagnoses)}"
        chat = rng.choice(list(self.last)) if self.last else None
        roll, fault = rng.random(), None
        if chat is None or roll < 0.15:
            chat = self._start(name)
        elif roll < 0.25 and not fault_rate:
            chat = self._fork(chat, name)
        elif roll < 0.3:
            chat = self._subagent(chat, name)
        elif roll < 0.95:
            fault = rng.choice(self.faults)(chat, rng) if rng.random() < fault_rate else None
            self._grow(chat)
        if rng.random() < 0.1 and self.log.bodies:
            self.log.send(chat, after_s=1, status=rng.choice([429, 529]))
        before = self.last.get(chat)
        self.last[chat] = self.log.send(chat, after_s=3)
        return self.last[chat], before, fault

    def _start(self, name):
        system, app_tools = self.rng.choice(self.apps)
        chat = Chat(name, system, self.marker, tools=app_tools).fork(name)
        if self.rng.random() < 0.3:
            chat.messages = [user("Hello")]
        return chat

    def _subagent(self, chat, name):
        """It has a system prompt of its own, and is given its caller's task."""
        helper = Chat(name, words(2400, "helper"), self.marker, tools=tools(2, "helper"))
        helper.messages = [user(text(words(30, name)), *chat.fork(name).messages[0]["content"][:1])]
        if helper.messages[0]["content"][1]["type"] != "text":
            del helper.messages[0]["content"][1]
        return helper

    def _fork(self, chat, name):
        fork = chat.fork(name, self.rng.randrange(1, len(chat.messages) + 1, 2))
        if len(fork.messages) > 1 and self.rng.random() < 0.5:
            fork.messages[-1] = user(words(50, name))
            return fork
        return self._grow(fork)

    def _grow(self, chat):
        roll = self.rng.random()
        if roll < 0.2:
            # Short turns that turn up in every conversation.
            chat.messages += [assistant(words(40, self.rng.random())), user("continue")]
        elif roll < 0.5:
            chat.talk(self.rng.choice([5, 80, 1500]))
        else:
            chat.use_tools(self.rng.choice(self.widths), 40)
        return chat
