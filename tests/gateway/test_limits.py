"""A body past a limit is relayed unread, and its bill is still recorded."""

import json

import pytest

from support.gateway_harness import ask
from warmfront.gateway.reading import MAX_BLOCKS, read_body
from warmfront.gateway.wire import Request

TEXT = {"type": "text", "text": "a"}
SHAPES = {
    "messages": lambda n: {"messages": [{"role": "user", "content": "a"}] * n},
    "blocks": lambda n: {"messages": [{"role": "user", "content": [TEXT, TEXT]}] * (n // 2)},
    "nested": lambda n: {
        "messages": [{"content": [{"type": "tool_result", "content": [TEXT] * n}]}]
    },
    "tools": lambda n: {"messages": [], "tools": [{"name": "some_tool"}] * n},
    "converse": lambda n: {"messages": [], "toolConfig": {"tools": [{"toolSpec": {}}] * n}},
    "responses": lambda n: {"input": [{"role": "user", "content": [TEXT] * n}]},
    "gemini": lambda n: {"contents": [{"parts": [{"text": "some"}] * n}]},
}


def read(body):
    return read_body(Request("http://127.0.0.1", "/", [], [json.dumps(body).encode()]))


@pytest.mark.parametrize("shape", SHAPES)
def test_blocks_are_counted_wherever_they_stand(shape):
    assert read(SHAPES[shape](MAX_BLOCKS)) == SHAPES[shape](MAX_BLOCKS)
    assert read(SHAPES[shape](MAX_BLOCKS + 2)) is None


def test_a_million_brackets_are_not_decoded():
    def body(rows):
        return {"messages": [{"content": [{"type": "tool_use", "input": {"rows": [[]] * rows}}]}]}

    assert read(ask("{[" * 400_000 + " " * 2_000_000))
    assert read(body(1_000_000)) is None


def test_a_body_with_too_many_blocks_goes_as_it_came(gateway, upstream):
    sent = json.dumps(ask([TEXT] * 100_000)).encode()

    assert gateway.post(sent).status_code == 200

    assert [visit.body for visit in upstream.visits] == [sent]
    (row,) = gateway.recorded(1)
    assert (row.billed.written_tokens, row.markers) == (3000, None)
