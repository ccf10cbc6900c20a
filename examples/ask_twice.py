"""Ask `warmfront serve` two questions about one long text, and show what the cache did."""

import sys
import time

import anthropic

url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8480"
client = anthropic.Anthropic(base_url=url, api_key="any")
manual = "Open the valve before you start the pump. " * 200

for question in ("What comes first?", "What comes second?"):
    start = time.perf_counter()
    usage = client.messages.create(
        model="any",
        max_tokens=1,
        system=[{"type": "text", "text": manual, "cache_control": {"type": "ephemeral"}}],
        messages=[{"role": "user", "content": question}],
    ).usage
    written, read = usage.cache_creation_input_tokens, usage.cache_read_input_tokens
    print(f"wrote {written} tokens, read {read}, in {1000 * (time.perf_counter() - start):.0f} ms")
