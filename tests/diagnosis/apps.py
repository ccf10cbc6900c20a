"""Seeded applications, each of which can lay out its prompt rightly or wrongly."""

import random
from typing import NamedTuple

from tests.diagnosis.traffic import MARKER, MODEL, Log, assistant, call, result, text, tools, user
from tests.diagnosis.wires import WIRES
from warmfront.diagnosis.analyser import Analyser
from warmfront.logs.formats.native import exchange_from_record

APPS = ("retrieval", "user_header", "few_shot", "agent")
_SYLLABLES = [a + b for a in "bcdfghlmnprst" for b in "aeiou"]


def prose(count, seed):
    """Lines of `count` words in all."""
    rng = random.Random(str(seed))
    found = ["".join(rng.choices(_SYLLABLES, k=2))[: rng.choice((3, 3, 4))] for _ in range(count)]
    return "".join(word + (" \n" if rng.random() < 0.05 else " ") for word in found)


class Opening(NamedTuple):
    changing: str
    question: str
    steps: int
    after_s: float


class App:
    def __init__(self, name, seed):
        self.name, self.seed, self.rng = name, seed, random.Random(f"{name} {seed}")
        rng = self.rng
        self.wire = list(WIRES)[seed % len(WIRES)]
        self.fixed = prose(rng.randint(2600, 6000), (name, seed))
        self.shape = rng.choice(("one_string", "two_blocks", "in_the_message"))
        self.tools = tools(rng.randint(1, 4), seed) if name == "agent" else []
        self._pool = rng.choice((12, 40, 1000))
        self.openings = [self._opening(number) for number in range(rng.randint(8, 24))]

    def _opening(self, number):
        rng, seed, steps = self.rng, self.seed, 0
        picks = rng.sample(range(self._pool), 3)
        if self.name == "retrieval":
            changing = "".join(f"Source: {prose(220, (seed, 'chunk', n))}\n" for n in picks)
        elif self.name == "few_shot":
            changing = "".join(f"Example: {prose(70, (seed, 'shot', n))}\n" for n in picks)
        elif self.name == "user_header":
            changing = f"You talk to {prose(2, (seed, number))}. {prose(25, (seed, number, 1))}\n"
        else:
            changing, steps = f"Task: {prose(150, (seed, 'task', number))}\n", rng.randint(1, 4)
        return Opening(changing, prose(20, (seed, "question", number)), steps, rng.uniform(5, 60))

    def wrong(self, opening):
        if self.shape == "one_string":
            return [text(opening.changing + self.fixed, MARKER)], [opening.question]
        if self.shape == "two_blocks":
            return [text(opening.changing), text(self.fixed, MARKER)], [opening.question]
        content = [text(opening.changing + self.fixed, MARKER), opening.question]
        return [text("Be brief.")], content

    def right(self, opening):
        front = [text("Be brief.")] * (self.shape == "in_the_message")
        return [*front, text(self.fixed, MARKER)], [opening.changing, opening.question]

    def right_in_system(self, opening):
        return [text(self.fixed, MARKER), text(opening.changing)], [opening.question]

    def right_in_one_string(self, opening):
        return [text(self.fixed + opening.changing, MARKER)], [opening.question]

    def no_fixed_text(self, opening):
        """Only documents, which recur by chance."""
        return [text("Be brief.")], [text(opening.changing * 3, MARKER), opening.question]

    def records(self, layout, **fields):
        log = Log(self.wire)
        for number, opening in enumerate(self.openings):
            system, content = layout(opening)
            messages, after_s = [user(*content)], opening.after_s
            for step in range(opening.steps + 1):
                body = {"model": MODEL, "tools": self.tools, "system": system, **fields}
                body |= {"messages": marked(messages) if opening.steps else messages}
                log.send(body, after_s)
                name, after_s = f"{number}_{step}", 5
                messages = [*messages, assistant(call(name)), user(result(name, prose(200, name)))]
        return log.records


def marked(messages):
    *earlier, last = messages
    *blocks, newest = last["content"]
    return [*earlier, {**last, "content": [*blocks, {**newest, "cache_control": MARKER}]}]


def judged(records, *, hindsight=True):
    analyser = Analyser(hindsight=hindsight)
    diagnoses = [analyser.observe(exchange_from_record(record)) for record in records]
    return diagnoses, analyser.finish()
