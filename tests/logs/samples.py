"""Small inputs in each format."""

import json
import struct
import zlib
from base64 import b64encode

from support.log_writers import MODEL
from warmfront.logs.reader import read_exchanges

URL = "https://api.anthropic.com/v1/messages"
HANDBOOK = "Answer from the handbook, and quote the clause that you rely on. " * 180
MARKER = {"type": "ephemeral"}


def at(seconds):
    return f"2026-06-01T{10 + seconds // 3600}:{seconds // 60 % 60:02}:{seconds % 60:02}Z"


def request(system=HANDBOOK, question="Hello", model=MODEL):
    return {
        "model": model,
        "max_tokens": 100,
        "system": [{"type": "text", "text": system, "cache_control": MARKER}],
        "messages": [{"role": "user", "content": question}],
    }


def response(uncached=5, written=0, read=0, output=10, model=MODEL):
    usage = {
        "input_tokens": uncached,
        "cache_creation_input_tokens": written,
        "cache_read_input_tokens": read,
        "output_tokens": output,
    }
    return {"model": model, "stop_reason": "end_turn", "usage": usage}


def jsonl(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def write(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(jsonl(records))
    return path


def sse(events, end="\n"):
    return "".join(f"event: x{end}data: {json.dumps(event)}{end}{end}" for event in events).encode()


def message_events(**counts):
    whole = response(**counts)
    start = whole | {"id": "msg_1", "stop_reason": None, "content": []}
    start["usage"] = whole["usage"] | {"output_tokens": 1}
    return [
        {"type": "message_start", "message": start},
        {"type": "ping"},
        {"type": "content_block_delta", "delta": {"type": "text_delta", "text": "héllo"}},
        {
            "type": "message_delta",
            "delta": {"stop_reason": "end_turn"},
            "usage": {"output_tokens": whole["usage"]["output_tokens"], "input_tokens": None},
        },
        {"type": "message_stop"},
    ]


def aws_frames(events):
    headers = b"\x0b:event-type\x07\x00\x05chunk"
    frames = b""
    for event in events:
        payload = json.dumps(event).encode()
        prelude = struct.pack(">II", len(headers) + len(payload) + 16, len(headers))
        frame = prelude + struct.pack(">I", zlib.crc32(prelude)) + headers + payload
        frames += frame + struct.pack(">I", zlib.crc32(frame))
    return frames


def invoke_chunks(events):
    return [{"bytes": b64encode(json.dumps(event).encode()).decode()} for event in events]


def read_caches(*paths, **options):
    problems, options = [], {"sums": True} | options
    caches = [list(cache) for cache in read_exchanges(paths, on_problem=problems.append, **options)]
    return caches, problems


def read_clean(*paths):
    """The exchanges of logs that have no problem."""
    caches, problems = read_caches(*paths)
    assert problems == []
    return [exchange for cache in caches for exchange in cache]
