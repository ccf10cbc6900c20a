"""Write claude-code.jsonl.gz: one made-up working day, in the format of Claude Code's transcripts.

No provider was called. Each turn reads the last one's prompt, unless five minutes have passed or
the model has changed.
"""

import gzip
import json
from datetime import UTC, datetime, timedelta
from pathlib import Path
from random import Random

TURNS, MODEL_SWITCH_TURN = 120, 70
LIFETIME_S = 300


def lines(random: Random) -> list[dict]:
    now, cached, written = datetime(2026, 11, 17, 9, tzinfo=UTC), 0, []
    for turn in range(TURNS):
        pause_s = random.uniform(400, 1500) if random.random() < 0.07 else random.uniform(5, 40)
        now += timedelta(seconds=pause_s)
        prompt = (cached or 18_000) + random.randrange(200, 1500)
        read = cached if pause_s < LIFETIME_S and turn != MODEL_SWITCH_TURN else 0
        usage = {
            "input_tokens": 3,
            "cache_read_input_tokens": read,
            "cache_creation_input_tokens": prompt - read,
            "output_tokens": random.randrange(50, 600),
        }
        model = "claude-sonnet-5" if turn < MODEL_SWITCH_TURN else "claude-opus-5"
        answer = {
            "id": f"msg_{turn:024}",
            "model": model,
            "stop_reason": "end_turn",
            "usage": usage,
        }
        common = {"sessionId": "example", "cwd": "/src/shop", "timestamp": now.isoformat()}
        for kind, message in (("user", {"role": "user", "content": "…"}), ("assistant", answer)):
            parent = written[-1]["uuid"] if written else None
            own = {"type": kind, "uuid": f"{kind}-{turn}", "parentUuid": parent, "message": message}
            written.append(common | own)
        cached = prompt
    return written


if __name__ == "__main__":
    text = "".join(f"{json.dumps(line)}\n" for line in lines(Random(1)))
    packed = gzip.compress(text.encode(), mtime=0)
    Path(__file__).with_name("claude-code.jsonl.gz").write_bytes(packed)
