"""Finds the current time in the part of a prompt that other requests should share.

Within one minute such a prefix repeats, so a test passes, and in production it misses.
"""

import re
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime, timedelta

from warmfront.diagnosis.texts import says_now, text_of
from warmfront.prompt.model import Block, Prompt, Tier

ANY_ZONE_S = range(-12 * 3600, 14 * 3600 + 1, 1800)
_CLOCK = re.compile(
    r"(?<![\d:+])(\d\d?):(\d\d)(?::\d\d(?:[.,]\d+)?)?(?!\d)(?:\s?([AaPp])\.?[Mm]\b)?"
)
_EPOCH = re.compile(r"(?<![\d.])(\d{10})(?:\d{3})?(?!\d)")
_AGE_S = 180
"""How long before its request a program may have read the clock."""
_NEARBY_CHARS = 40


def shared_blocks(prompt: Prompt) -> Sequence[Block]:
    """The cached blocks that the next request should have too.

    A conversation resends its messages as they were, so a time in one of them does no harm.
    """
    blocks, markers = prompt.blocks, prompt.markers
    end = markers[-1].block + 1 if markers else 0
    head = sum(block.tier is not Tier.MESSAGES for block in blocks)
    if any(block.role == "assistant" for block in blocks):
        end = min(end, head)
    elif end == len(blocks):
        # The newest block is where what varies belongs. Only an earlier marker shares the messages.
        end = max([min(end, head), *(marker.block + 1 for marker in markers[:-1])])
    return blocks[:end]


def current_time(
    prompt: Prompt, times_s: Iterable[float], zones_s: Sequence[int]
) -> tuple[int, int] | None:
    """The block and offset of the first such time. With no date it must be in one of the zones."""
    times_s = list(times_s)
    for at, block in enumerate(shared_blocks(prompt)):
        if block.kind == "text" or block.tier is Tier.TOOLS:
            text = text_of(block)
            found = (offset for now_s in times_s for offset in _offsets(text, now_s, zones_s))
            if (offset := min(found, default=None)) is not None:
                return at, offset
    return None


def _offsets(text: str, now_s: float, zones_s: Sequence[int]) -> Iterable[int]:
    if not 0 < now_s < 10**10:
        return
    if f"{now_s:.0f}"[:6] in text:
        yield from (m.start() for m in _EPOCH.finditer(text) if abs(now_s - int(m[1])) <= _AGE_S)
    for match in _CLOCK.finditer(text) if ":" in text else ():
        hour = int(match[1]) if not match[3] else int(match[1]) % 12 + 12 * (match[3] in "Pp")
        # The zone in which it is that time now, if there is one.
        shift_s = hour * 3600 + int(match[2]) * 60 - now_s % 86_400
        for zone_s in ANY_ZONE_S:
            if (zone_s - shift_s) % 86_400 <= _AGE_S and _is_now(
                text, match, now_s, zone_s, zones_s
            ):
                yield match.start()


def _is_now(
    text: str, match: re.Match[str], now_s: float, zone_s: int, zones_s: Sequence[int]
) -> bool:
    """Timetables are full of times, so one counts only beside today's date or a word like "now"."""
    today = datetime.fromtimestamp(now_s, UTC) + timedelta(seconds=zone_s)
    start, end = match.span()
    near = text[max(0, start - _NEARBY_CHARS) : start] + " " + text[end : end + _NEARBY_CHARS]
    numbers = set(map(int, re.findall(r"\d{1,4}", near)))
    return {today.year, today.day} <= numbers or (zone_s in zones_s and says_now(text, start))
