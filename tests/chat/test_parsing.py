import random

import pytest

from tests.chat.support import blocks_of
from warmfront.apis.answer import BlockStart, Delta, Stop
from warmfront.chat.parsing import ReplyParser
from warmfront.chat.syntax import PLAIN_CALLS, CallSyntax

QWEN, LLAMA = PLAIN_CALLS, CallSyntax("", "", "parameters")
OSLO = '{"name": "weather", "arguments": {"city": "Oslo"}}'
CLOCK = '{"name": "clock", "parameters": {}}'
OSLO_CALL, CLOCK_CALL = ("weather", {"city": "Oslo"}), ("clock", {})


def tagged(body):
    return f"<tool_call>\n{body}\n</tool_call>"


def parse_pieces(pieces, syntax, options):
    parser = ReplyParser(syntax, {"weather": {}, "clock": {}}, **options)
    events = [event for piece in pieces for event in parser.feed(piece)]
    return blocks_of(events + parser.finish()), parser.stop


def parse(text, syntax=QWEN, **options):
    """The result, which must be the same wherever the text is split."""
    whole = parse_pieces([text], syntax, options)
    for pieces in [text, *([text[:at], text[at:]] for at in range(len(text)))]:
        assert parse_pieces(pieces, syntax, options) == whole, pieces
    return whole


@pytest.mark.parametrize(
    ("syntax", "text", "blocks"),
    [
        (QWEN, tagged(OSLO), [OSLO_CALL]),
        (QWEN, f"Let me see.\n\n{tagged(OSLO)}\n", [("text", "Let me see."), OSLO_CALL]),
        (QWEN, f"\n{tagged(OSLO)}\n{tagged(CLOCK)}\nOk", [OSLO_CALL, CLOCK_CALL, ("text", "Ok")]),
        (QWEN, f"<tool_call>{OSLO}", [OSLO_CALL]),
        (QWEN, tagged('{"arguments": "{\\"city\\": \\"Oslo\\"}", "name": "weather"}'), [OSLO_CALL]),
        (QWEN, tagged('{"name": "clock"}'), [CLOCK_CALL]),
        (
            QWEN,
            tagged(OSLO.replace("Oslo", '}\\"</tool_call>\\\\')),
            [("weather", {"city": '}"</tool_call>\\'})],
        ),
        (
            QWEN,
            tagged(OSLO.replace('"Oslo"', str(10**30 + 1))),
            [("weather", {"city": 10**30 + 1})],
        ),
        (QWEN, f"<tool_call> oh {tagged(OSLO)}", [("text", "<tool_call> oh"), OSLO_CALL]),
        (LLAMA, CLOCK, [CLOCK_CALL]),
        (LLAMA, f' {{"type": "function", {CLOCK[1:]}\n', [CLOCK_CALL]),
        (LLAMA, f"{OSLO}; {CLOCK}\n{CLOCK}", [OSLO_CALL, CLOCK_CALL, CLOCK_CALL]),
    ],
)
def test_calls_are_found_wherever_the_text_is_split(syntax, text, blocks):
    assert parse(text, syntax) == (blocks, None)


@pytest.mark.parametrize(
    ("syntax", "text"),
    [
        (QWEN, "So " + tagged(OSLO[:-1])),
        (QWEN, tagged(OSLO + "}")),
        (QWEN, tagged(OSLO.replace('"Oslo"', "Oslo"))),
        (QWEN, tagged(OSLO.replace('"Oslo"', "NaN"))),
        (QWEN, tagged(OSLO.replace("weather", "unknown"))),
        (QWEN, tagged('{"name": ["weather"], "arguments": {}}')),
        (QWEN, tagged('{"name": "weather", "arguments": [1]}')),
        (QWEN, tagged('{"name": "weather", "city": "Oslo"}')),
        (QWEN, '<tool_call>\n{"name": "wea'),
        (QWEN, "a < b, <tool \n"),
        (QWEN, OSLO),
        (LLAMA, '{"city": {"name": "clock"}}'),
        (LLAMA, f"For example:\n{CLOCK}"),
        (LLAMA, " " + CLOCK[:-1]),
    ],
)
def test_a_malformed_call_is_text_with_nothing_lost(syntax, text):
    assert parse(text, syntax) == ([("text", text)], None)


def test_without_parallel_calls_the_first_call_ends_the_reply():
    found = parse(f"{tagged(OSLO)}\n{tagged(CLOCK)}", parallel_calls=False)

    assert found == ([OSLO_CALL], Stop("tool_use"))


@pytest.mark.parametrize(
    ("thinking", "text", "blocks"),
    [
        ("maybe", "<think>\nA < b.\n</think>\n\nYes", [("thinking", "A < b."), ("text", "Yes")]),
        ("maybe", "<think>\n\n</think>\n\nYes", [("text", "Yes")]),
        ("maybe", "<thin ice", [("text", "<thin ice")]),
        (
            "begun",
            f"{tagged(CLOCK)}</think>{tagged(OSLO)}",
            [("thinking", tagged(CLOCK)), OSLO_CALL],
        ),
        ("begun", "Cut </thi", [("thinking", "Cut </thi")]),
        ("never", "<think>a</think>", [("text", "<think>a</think>")]),
    ],
)
def test_a_thought_is_a_block_of_its_own(thinking, text, blocks):
    assert parse(text, thinking=thinking) == (blocks, None)


@pytest.mark.parametrize(
    ("text", "sequences", "kept", "found"),
    [
        ("one, two, three", [", th"], "one, two", ", th"),
        ("aaab", ["aab"], "a", "aab"),
        ("abcd", ["abcd", "bc"], "a", "bc"),
        ("a\n\nb", ["\n\n"], "a", "\n\n"),
        ("it ends in ST", ["STOP"], "it ends in ST", None),
    ],
)
def test_the_first_stop_sequence_to_be_complete_ends_the_text(text, sequences, kept, found):
    stop = found and Stop("stop_sequence", found)

    assert parse(text, stop_sequences=sequences) == ([("text", kept)], stop)


def test_stop_sequences_do_not_look_into_thoughts_or_calls():
    found = parse(f"Oslo</think>{tagged(OSLO)}", thinking="begun", stop_sequences=["Oslo"])

    assert found == ([("thinking", "Oslo"), OSLO_CALL], None)


def test_only_text_that_could_start_something_is_held_back():
    parser = ReplyParser(QWEN, {"weather": {}}, stop_sequences=["END"])

    assert parser.feed("Hi <to") == [BlockStart("text"), Delta("Hi")]
    assert parser.feed("p> EN") == [Delta(" <top> ")]


@pytest.mark.parametrize("syntax", [QWEN, LLAMA], ids=["qwen", "llama"])
def test_any_jumble_parses_the_same_however_it_is_split(syntax):
    rng = random.Random(4)
    parts = ["<tool_call>", "</tool_call>", "<think>", "</think>", CLOCK, "END", *' \n{}"\\;<aE']
    for _ in range(250):
        thinking = rng.choice(["never", "maybe", "begun"])
        text = "".join(rng.choices(parts, k=rng.randint(1, 7)))

        blocks, _ = parse(text, syntax, thinking=thinking, stop_sequences=["END", "a\n"])

        assert all(content != "" for _, content in blocks)
