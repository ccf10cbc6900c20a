"""Small logs, and ways to look at a page."""

import json
from datetime import UTC, datetime, timedelta

HANDBOOK = "Answer from the handbook, and name the page that you used. " * 200
START = datetime(2026, 12, 1, 9, tzinfo=UTC)
HOSTILE = "</script><img src=x onerror=alert(1)>"


def request(system=HANDBOOK, model="claude-sonnet-4-6", question="Where do I park?"):
    return {
        "model": model,
        "max_tokens": 1,
        "system": [{"type": "text", "text": system, "cache_control": {"type": "ephemeral"}}],
        "messages": [{"role": "user", "content": question}],
    }


def stamped(second, rest=HANDBOOK):
    return f"Now: 2026-12-01T09:00:{second:02}Z. {rest}"


def line(body=None, at_s=None, *, read=0, written=0, model="claude-sonnet-4-6", **fields):
    usage = {
        "input_tokens": 10,
        "cache_read_input_tokens": read,
        "cache_creation_input_tokens": written,
        "output_tokens": 0,
    }
    if at_s is not None:
        fields["time"] = (START + timedelta(seconds=at_s)).isoformat()
    if body is not None:
        fields["request"], model = body, body["model"]
    return {"provider": "anthropic", "response": {"model": model, "usage": usage}, **fields}


def two_faults():
    """At $3.45 lost a million tokens: three misses by a timestamp, then one by expiry."""
    clock = [line(request(stamped(n)), n, written=10_000, conversation="clock") for n in range(4)]
    other = request("Be brief, and give the date of each source. " * 200, "claude-sonnet-4-5")
    return [
        *clock,
        line(other, 10, written=4000, conversation="pause"),
        line(other, 20, read=4000, conversation="pause"),
        line(other, 900, written=4000, conversation="pause"),
    ]


def write_log(path, lines):
    path.write_text("".join(f"{json.dumps(each)}\n" for each in lines))
    return path


def tile(page, title):
    return page.locator(".tile", has=page.get_by_role("heading", name=title, exact=True))


def tab_to(page, target):
    for _ in range(100):
        page.keyboard.press("Tab")
        if target.evaluate("element => element === document.activeElement"):
            return
    raise AssertionError(f"the Tab key never reaches {target}")


def assert_tidy(page):
    """No value leaked unformatted, and on a phone nothing sticks out of the page."""
    text = page.locator("#page").inner_text()
    assert [
        word for word in ("NaN", "undefined", "null", "Infinity", "[object") if word in text
    ] == []
    size = page.viewport_size
    page.set_viewport_size({"width": 360, "height": 740})
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    page.set_viewport_size(size)
