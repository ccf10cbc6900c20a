"""Compare warmfront's prompts with transformers' for each chat template in a folder.

    python benchmarks/serve/templates.py FOLDER [--python PYTHON] [--show]

It needs the `torch` extra, or a PYTHON that has `transformers` and `jinja2`.
No model is needed: tokens are bytes, and the template's tags. For each conversation,
the prompt must be the same text, or differ by one of the rules in docs/reference/chat.md.
Then the template's own rendering of a thought and of calls is played back as a reply, and must
parse to them. Last, random logits must give a valid forced call wherever `max_tokens` cuts it.
"""

import argparse
import json
import re
import subprocess
import sys
from difflib import SequenceMatcher
from itertools import chain, takewhile
from operator import eq
from pathlib import Path

import jsonschema
import numpy as np

from warmfront.apis.answer import Answer, Stop
from warmfront.apis.anthropic.request import parse_messages
from warmfront.apis.anthropic.response import content
from warmfront.chat.base import ReplyOptions
from warmfront.chat.formats import load_chat_format
from warmfront.chat.syntax import PLAIN_TOOLS_INTRO
from warmfront.engine.sampling import choose
from warmfront.errors import InputError
from warmfront.models.model import Model

RENDERER = """
import json, sys
from transformers.utils.chat_template_utils import render_jinja_template
for line in sys.stdin:
    try:
        text = render_jinja_template(**json.loads(line))[0][0]
    except Exception:
        text = None
    print(json.dumps(text), flush=True)
"""
TAG = re.compile(
    r'<\|"\|>|<\|ifm\|\w+\|>|<\|[\w:]+\|?>|<\w+\|>|<｜(?!DSML)[^<>｜]+｜>|｜DSML｜|\[/?[A-Z_]{4,}\]|\]~!?b[\[\]]|\[e~\['  # noqa: RUF001
    r"|</?(?:\w+:)?(?:think|tool_call|tool_response|arg_key|arg_value)>|</?s>"
)
STOPS = re.compile(r"</s>|\[e~\[|.*(im_end|eot_id|end.of.(text|sentence)|\|call\||return|turn\|).*")
ANY_TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
CLOSES_A_PART = re.compile(r"<\|(close|sep|END_RESPONSE|END_TEXT|end_message)\|>")
TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
SCHEMA = {
    "type": "object",
    "properties": {
        "path": {"type": "string", "description": "Where."},
        "text": {"type": "string"},
        "mode": {"type": "string", "enum": ["add", "replace"]},
        "line": {"type": "integer", "minimum": 1},
        "force": {"type": "boolean"},
        "tags": {"type": "array", "items": {"type": "string"}, "minItems": 2},
        "owner": {"type": "object", "properties": {"id": {"type": "number"}}},
    },
    "required": ["path", "mode", "tags"],
}
TOOLS = [
    {"name": "edit", "description": "Edits a résumé.", "input_schema": SCHEMA},
    {
        "name": "edit_log",
        "description": "Lists edits.",
        "input_schema": {"type": "object", "properties": {}},
    },
]
EDIT = {
    "path": "2024",
    "text": ' if (a < b) {\n  say("it\'s é");\n}\n',
    "mode": "add",
    "line": 12,
    "force": True,
    "tags": ["x", "y, z"],
    "owner": {"id": 1.5},
}
CALLS = [("call00001", "edit", EDIT), ("call00002", "edit_log", {})]


def said(text="", thought="", calls=()):
    return {"role": "assistant", "text": text, "thought": thought, "calls": calls}


def user(text):
    return {"role": "user", "text": text}


def result(at):
    return {"role": "tool", "text": f'Result {at}: "done"\nVoilà.', "call": CALLS[at]}


SYSTEM, ASKED = {"role": "system", "text": "The rules."}, user("Question one?")
ONE_CALL = [SYSTEM, ASKED, said(calls=CALLS[:1]), result(0)]
# Each is its turns, whether tools are offered, and whether thinking is asked for.
CONVERSATIONS = {
    "plain": ([SYSTEM, ASKED, said("Answer one."), user("Question two?")], False, False),
    "no system": ([ASKED], False, False),
    "tools": ([SYSTEM, ASKED], True, False),
    "tools alone": ([ASKED], True, False),
    "call": (ONE_CALL, True, False),
    "two rounds": ([*ONE_CALL, said(calls=CALLS[1:]), result(1)], True, False),
    "text and call": ([ASKED, said("One moment.", calls=CALLS[:1]), result(0)], True, False),
    "parallel": ([SYSTEM, ASKED, said(calls=CALLS), result(0), result(1)], True, False),
    "later turn": ([*ONE_CALL, said("Answer one."), user("Question two?")], True, False),
    "thinking": ([SYSTEM, ASKED], False, True),
    "thought and call": ([ASKED, said("", "A thought.", CALLS[:1]), result(0)], True, True),
    "old thought": ([ASKED, said("Answer one.", "A thought."), user("Question two?")], False, True),
}


class Subject:
    """One template, as transformers runs it and as warmfront does."""

    def __init__(self, source, renderer):
        self.source, self.renderer, self.misread = source, renderer, []
        # A real model stops at the tag that ends its turn, and has a token for it.
        turn = self.theirs([ASKED, said("Answer one."), user("Question two?")], False, False) or ""
        ends = ANY_TAG.findall(turn.partition("Answer one.")[2].partition("Question")[0])
        ends = [tag for tag in ends if not CLOSES_A_PART.search(tag)][:1]
        ends = [] if "<|channel|>" in source else ends  # There, <|end|> closes only a part.
        self.tags = sorted({*TAG.findall(source), *TOKENS.values(), *ends}, key=len, reverse=True)
        stopping = [tag for tag in self.tags if STOPS.fullmatch(tag)]
        self.stops = [256 + self.tags.index(tag) for tag in dict.fromkeys(ends + stopping)]
        self.size = 256 + len(self.tags)
        stops = frozenset(self.stops)
        model = Model("any", "llama", Path(), 8192, self._tokenizer(), source, TOKENS, stops, "")
        self.format = load_chat_format(model)

    def _tokenizer(self):
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        added = [
            {
                "id": 256 + at,
                "content": tag,
                "special": not tag.strip("</>").isidentifier(),
                **flags,
            }
            for at, tag in enumerate(self.tags)
        ]
        vocab = {f"<0x{byte:02X}>": byte for byte in range(256)}
        model = {"type": "BPE", "vocab": vocab, "merges": [], "byte_fallback": True}
        return json.dumps({"version": "1.0", "added_tokens": added, "model": model})

    def ids(self, text):
        parts = re.split(f"({'|'.join(map(re.escape, self.tags))})", text)
        tokens = (
            [256 + self.tags.index(x)] if at % 2 else x.encode() for at, x in enumerate(parts)
        )
        return list(chain.from_iterable(tokens))

    def text(self, ids):
        return b"".join(bytes([x]) if x < 256 else self.tags[x - 256].encode() for x in ids).decode(
            errors="replace"
        )

    def theirs(self, turns, tools, thinking, *, reply=True):
        """None if the template refuses."""
        functions = [
            {
                "type": "function",
                "function": {
                    "name": t["name"],
                    "description": t["description"],
                    "parameters": t["input_schema"],
                },
            }
            for t in TOOLS
        ]
        request = {
            "conversations": [[self._message(turn) for turn in turns]],
            "tools": functions if tools else None,
            "chat_template": self.source,
            "add_generation_prompt": reply,
            "enable_thinking": thinking,
        }
        print(json.dumps(request | TOKENS), file=self.renderer.stdin, flush=True)
        return json.loads(self.renderer.stdout.readline())

    def _message(self, turn):
        message = {"role": turn["role"], "content": turn["text"]}
        if turn["role"] == "tool":
            message |= {"tool_call_id": turn["call"][0], "name": turn["call"][1]}
        if turn.get("calls"):
            message["tool_calls"] = [
                {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}
                for id_, name, arguments in turn["calls"]
            ]
        if (thought := turn.get("thought")) and "[THINK]" in self.source:
            blocks = [
                {"type": "thinking", "thinking": thought},
                {"type": "text", "text": turn["text"]},
            ]
            message["content"] = blocks
        elif thought:
            message |= {"reasoning_content": thought, "thinking": thought}
        return message

    def ours(self, turns, tools, thinking):
        rendering = self.format.render(prompt_of(turns, tools), ReplyOptions(thinking=thinking))
        ids = list(chain.from_iterable(rendering.tokenize()))
        text = self.text(ids)
        return text if self.ids(text) == ids else f"A tag is spelt out in: {text}"

    def answer(self, logits_at, max_tokens, **options):
        reply = self.format.reply(prompt_of([ASKED], True), ReplyOptions(**options))
        answer = Answer("", "", 0)
        for at in range(max_tokens):
            token = choose(logits_at(at), reply.choice()).token
            for event in reply.take(token, last=at + 1 == max_tokens)[1]:
                if isinstance(event, Stop):
                    return content(answer)
                answer.add(event)
        raise AssertionError("The reply did not stop.")


def prompt_of(turns, tools):
    body = {"tools": TOOLS if tools else [], "messages": []}
    for turn in turns:
        if turn["role"] == "system":
            body["system"] = turn["text"]
        elif turn["role"] == "tool":
            block = {"type": "tool_result", "tool_use_id": turn["call"][0], "content": turn["text"]}
            body["messages"].append({"role": "user", "content": [block]})
        else:
            body["messages"].append({"role": turn["role"], "content": blocks_of(turn)})
    return parse_messages(body)


def blocks_of(turn):
    blocks = [{"type": "thinking", "thinking": turn["thought"]}] if turn.get("thought") else []
    blocks += [{"type": "text", "text": turn["text"]}] if turn["text"] else []
    calls = turn.get("calls", ())
    return blocks + [{"type": "tool_use", "id": i, "name": n, "input": a} for i, n, a in calls]


def keeps_all(text, turns):
    """Whether a prompt has each turn's text and calls, in order."""
    words = [[turn["text"][:8], *(call[1] for call in turn.get("calls", ()))] for turn in turns]
    return re.search(".*".join(map(re.escape, filter(None, chain(*words)))), text, re.DOTALL)


def compare(subject, turns, tools, thinking):
    """`same`, the rule by which the prompts differ, or None."""
    ours, theirs = subject.ours(turns, tools, thinking), subject.theirs(turns, tools, thinking)
    if ours == theirs:
        return "same"
    if not keeps_all(ours, turns):
        return None
    if theirs is None or not keeps_all(theirs, turns):
        return "nothing is lost"
    layout = subject.format._layout(ReplyOptions())
    if tools and not layout.native_tools:
        return "generic tools" if PLAIN_TOOLS_INTRO in ours else None
    if not thinking and layout.thought and theirs.rstrip().endswith(layout.thought.opener):
        ours = ours.removesuffix(layout.thought_end)
        if ours == theirs:
            return "thought closed"
    if (thought := turns[-2:][0].get("thought")) and thought not in theirs and thought in ours:
        return (
            "history kept"
            if ours.endswith(theirs[theirs.rindex(turns[-1]["text"][:8]) :])
            else None
        )
    # Is the turn before the last question written as it was while it was the newest?
    earlier = turns[:-2] if turns[-3:-2] and turns[-3]["role"] == "tool" else turns[:-1]
    if len(turns) > 2 and turns[-1]["role"] == "user":
        before = subject.theirs(earlier, tools, thinking, reply=False)
        kept = before[: before.rindex(earlier[-1]["text"][:8])]
        ending = theirs[theirs.rindex(turns[-1]["text"]) :]
        if not theirs.startswith(kept) and ours.startswith(kept) and ours.endswith(ending):
            return "history kept"
    # Does the template frame the same turns as we do, once the system text is taken away?
    if turns[0] == SYSTEM and (bare := subject.theirs(turns[1:], tools, thinking)):
        head, asked = theirs.partition(ASKED["text"])[0], bare.find(ASKED["text"])
        if ours == head + bare[asked:]:
            return "framed as without system text"
    return None


def parses(subject, turn):
    """Whether a turn, as the template writes it, is read back. None if it cannot write it."""
    if turn["calls"] and not subject.format._layout(ReplyOptions()).native_tools:
        return None  # The model is told to write the generic format, and not this one.
    start = subject.theirs([ASKED], True, True)
    whole = subject.theirs([ASKED, turn], True, True, reply=False)
    if whole is None or not keeps_all(whole, [ASKED, turn]) or turn["thought"] not in whole:
        return None
    thought = subject.format._layout(ReplyOptions()).thought
    if turn["thought"] and thought and start.rstrip().endswith(thought.closer):
        return None  # Another variable than `enable_thinking` switches its thoughts on.
    # A prompt that opens a thought must have one, so such turns are played with thinking off.
    thinking = bool(turn["thought"])
    if not thinking:
        whole = subject.theirs([ASKED, turn], True, False, reply=False)
        start = subject.theirs([ASKED], True, False)
    shared = len(list(takewhile(bool, map(eq, subject.ids(start), subject.ids(whole)))))
    written = subject.text(subject.ids(whole)[shared:])
    if not thinking and thought:
        # The prompt has closed the thought already.
        before, closed, after = written.partition(thought.closer)
        written = after.lstrip() if closed and before.strip() in ("", thought.opener) else written
    script = [*subject.ids(written), subject.stops[0]]

    def logits_at(at):
        return np.eye(1, subject.size, script[at], np.float32)[0]

    def plain(blocks):
        return [{k: v for k, v in b.items() if k not in ("id", "signature")} for b in blocks]

    blocks = subject.answer(logits_at, len(script), temperature=0, thinking=thinking)
    if plain(blocks) != plain(blocks_of(turn)):
        subject.misread.append((subject.text(script), plain(blocks)))
    return plain(blocks) == plain(blocks_of(turn))


def forces(subject):
    random = np.random.default_rng(0)
    for max_tokens in (1, *range(10, 200, 17), 600):
        blocks = subject.answer(
            lambda _: random.normal(size=subject.size).astype(np.float32),
            max_tokens,
            tool_choice="tool",
            tool_name="edit",
            seed=max_tokens,
        )
        if [block["type"] for block in blocks] != ["tool_use"]:
            subject.misread.append((f"A forced call of {max_tokens} tokens", blocks))
            return False
        if not jsonschema.Draft202012Validator(SCHEMA).is_valid(blocks[0]["input"]):
            return False
    return True


def show(subject, conversation):
    ours, theirs = subject.ours(*conversation), subject.theirs(*conversation) or ""
    for kind, a, b, c, d in SequenceMatcher(None, theirs, ours, autojunk=False).get_opcodes()[:12]:
        if kind != "equal":
            print("      after", repr(theirs[:a][-30:]), [theirs[a:b][:80], ours[c:d][:80]])


def check(path, renderer, verbose):
    try:
        subject = Subject(path.read_text(), renderer)
    except InputError as error:
        print(f"none {path.stem}: {error}")
        return None
    prompts = {name: compare(subject, *each) for name, each in CONVERSATIONS.items()}
    replies = {
        "answer": parses(subject, said("Answer one.")),
        "call": parses(subject, said(calls=CALLS[:1])),
        "calls": parses(subject, said(calls=CALLS)),
        "thought": parses(subject, said("Answer one.", "A thought.")),
        "thought and call": parses(subject, said("", "A thought.", CALLS[:1])),
        "forced": forces(subject),
    }
    faults = [f"prompt: {name}" for name, found in prompts.items() if found is None]
    faults += [f"reply: {name}" for name, found in replies.items() if found is False]
    rules = [f"{name}: {rule}" for name, rule in prompts.items() if rule not in (None, "same")]
    same, read = list(prompts.values()).count("same"), list(replies.values()).count(True)
    print(
        f"{'FAIL' if faults else 'ok  '} {path.stem}: {same} of {len(prompts)} prompts the same, "
        f"{read} replies read. {'; '.join(faults or rules)}"
    )
    for name, rule in prompts.items():
        if verbose and rule is None:
            print(f"    {name} ({rule})")
            show(subject, CONVERSATIONS[name])
    for written, read in subject.misread if verbose else ():
        print(f"    {written!r}\n      was read as {read}")
    return not faults


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="holds NAME.jinja files")
    parser.add_argument("--show", action="store_true", help="print how the prompts differ")
    parser.add_argument("--python", default=sys.executable, help="one that has transformers")
    arguments = parser.parse_args()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([arguments.python, "-c", RENDERER], **pipes) as renderer:
        paths = sorted(arguments.folder.glob("*.jinja"))
        passed = [check(path, renderer, arguments.show) for path in paths]
    counts = [passed.count(each) for each in (True, False, None)]
    print("{} templates pass, {} fail, and {} are refused.".format(*counts))
    return 0 if True in passed and False not in passed else 1


if __name__ == "__main__":
    sys.exit(main())
