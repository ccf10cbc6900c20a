"""Random mixes of applications, subagents, forks and faults, each line with a known answer."""

import random

import pytest

from tests.diagnosis.traffic import (
    HOUR_MARKER,
    MARKER,
    Chat,
    Log,
    assistant,
    cached,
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
    chat.fields["tools"].append(tools(count + 1, rng.random())[-1])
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
    force_tool,
    cut_result,
    slide_window,
]


class World:
    def __init__(self, seed, *, timed, billed):
        self.rng = rng = random.Random(seed)
        self.log = Log(timed=timed, billed=billed)
        self.marker = rng.choice([MARKER, HOUR_MARKER])
        systems = [words(rng.randrange(1500, 3000), (seed, n)) for n in range(2)]
        # The third shares its tools with the first, and the fourth its system prompt.
        self.apps = [
            (systems[0], tools(3, "a")),
            (systems[1], tools(4, "b")),
            (words(1800, (seed, "third")), tools(3, "a")),
            (systems[0], tools(2, "a")),
        ]
        self.last = {}

    def step(self, fault_rate):
        """Send one request. Return its diagnosis, the one before it, and the fault put in."""
        rng, name = self.rng, f"c{len(self.log.diagnoses)}"
        chat = rng.choice(list(self.last)) if self.last else None
        roll, fault = rng.random(), None
        if chat is None or roll < 0.15:
            system, app_tools = rng.choice(self.apps)
            chat = Chat(name, system, self.marker, tools=app_tools).fork(name)
        elif roll < 0.25 and not fault_rate:
            chat = self._fork(chat, name)
        else:
            fault = rng.choice(FAULTS)(chat, rng) if rng.random() < fault_rate else None
            self._grow(chat)
        before = self.last.get(chat)
        self.last[chat] = self.log.send(chat, after_s=3)
        return self.last[chat], before, fault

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
            chat.use_tools(self.rng.choice([1, 1, 25]), 40)
        return chat


MODES = pytest.mark.parametrize(
    ("timed", "billed"), [(True, True), (False, True), (True, False), (False, False)]
)


@MODES
@pytest.mark.parametrize("seed", range(6))
def test_healthy_traffic_raises_no_alarm(seed, timed, billed):
    world = World(seed, timed=timed, billed=billed)

    for _ in range(60):
        diagnosis, before, _ = world.step(fault_rate=0)

        assert diagnosis.miss is None
        if before and billed:
            assert diagnosis.predicted.read_tokens == diagnosis.billed.read_tokens


@MODES
@pytest.mark.parametrize("seed", range(6))
def test_each_fault_is_named_and_nothing_else_is(seed, timed, billed):
    world = World(seed, timed=timed, billed=billed)

    for _ in range(60):
        diagnosis, before, fault = world.step(fault_rate=0.3)

        miss = diagnosis.miss
        if fault is None:
            assert miss is None
            continue
        assert miss is not None, fault
        assert (miss.cause, miss.path[: len(fault[1])]) == fault
        assert diagnosis.conversation == before.conversation
        if billed:
            lost = min(cached(before), cached(diagnosis)) - diagnosis.billed.read_tokens
            assert miss.lost_tokens == lost
