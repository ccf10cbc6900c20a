"""The lessons. Each is a mistake, and the same requests with the mistake put right."""

import json
from typing import Any, NamedTuple

from warmfront.apis.api import Provider
from warmfront.cache.catalog import Catalog
from warmfront.cache.rules import Rules
from warmfront.cache.usage import Usage
from warmfront.console.playground.formats import FORMATS, MODELS
from warmfront.console.playground.scenario import FIRST_TOKEN_S, Scenario
from warmfront.diagnosis.fixes import lifetime_words
from warmfront.diagnosis.results import Cause, Miss
from warmfront.prompt.jsontext import Fields
from warmfront.prompt.model import Prompt

Body = dict[str, Any]

HIT = "hit"
_DEPOTS = ("Aberdeen", "Bristol", "Cardiff", "Derby", "Exeter", "Falkirk", "Glasgow", "Hull")
_SERVICES = ("economy", "standard", "express", "chilled", "fragile", "bulky", "insured")
# Long enough to pass each model's minimum by itself.
_HANDBOOK = "You answer questions for a parcel carrier. Follow this handbook. " + " ".join(
    f"From {depot}, {service} parcels leave at {8 + row + column}:30, may weigh up to "
    f"{5 * (column + 1)} kg, and are refunded in full when more than {8 - column} working days "
    "late. A second failed delivery returns them to the depot."
    for row, depot in enumerate(_DEPOTS)
    for column, service in enumerate(_SERVICES)
)


class Preset(NamedTuple):
    name: str
    title: str
    lesson: str
    fix: str
    mistake: Scenario
    fixed: Scenario


class _Pair(NamedTuple):
    first: Body
    second: Body
    gap_s: float = 30
    sends: int = 100


class _Lesson(NamedTuple):
    name: str
    title: str
    lesson: str
    fix: str
    cause: Cause
    mistake: _Pair
    fixed: _Pair


def presets(
    provider: Provider = Provider.ANTHROPIC, catalog: Catalog | None = None
) -> list[Preset]:
    rules = (catalog or Catalog()).rules(provider, MODELS[provider])
    ttl_s = rules.short_ttl_s
    lessons = [_timestamp(), _key_order(), _long_turn(), _expiry(ttl_s), _cold_burst()]
    lessons += [_fork(), _lifetimes(ttl_s)]
    if not rules.takes_markers:
        lessons = [_without_markers(each, rules) for each in lessons]

    def scenario(pair: _Pair, shows: str) -> Scenario:
        first, second = (json.dumps(FORMATS[provider](body), indent=2) for body in pair[:2])
        return Scenario((first, second), pair.gap_s, pair.sends, shows)

    return [
        Preset(*each[:4], scenario(each.mistake, each.cause), scenario(each.fixed, HIT))
        for each in lessons
    ]


def caveat(
    scenario: Scenario,
    first: Prompt,
    rules: Rules,
    miss: Miss | None,
    usage: Usage,
    costs: Fields | None,
) -> str | None:
    """Why a lesson does not come out as it says, under these rules and at this gap and count."""
    if (shows := scenario.shows) is None:
        return None
    ttl_s = max((marker.ttl_s for marker in first.markers), default=rules.short_ttl_s)
    early, late = scenario.gap_s < FIRST_TOKEN_S, scenario.gap_s >= ttl_s
    lifetime = f"{lifetime_words(ttl_s)} lifetime"
    if early and shows != Cause.CONCURRENT_WRITE:
        return "At this gap B starts before A's answer does, so it reads nothing, mistake or not."
    if late and not rules.ttl_known:
        return f"This provider publishes no lifetime. A {lifetime} is assumed, and B comes later."
    if late and shows == HIT and not rules.takes_markers:
        return f"The gap outlasts the {lifetime}, and this model takes no marker to lengthen it."
    if late and shows != Cause.EXPIRED:
        return f"The gap outlasts the {lifetime}, so B reads nothing, mistake or not."
    if shows == HIT and usage.read_tokens:
        if costs and costs["usd"]["as_sent"] >= costs["usd"]["no_cache"]:
            return "B hits, but so few requests do not repay the write. Send more."
        return None
    if miss and miss.cause == shows:
        return None
    if shows == Cause.EXPIRED and not late:
        return f"This gap is within the {lifetime}, so nothing expires."
    if shows == Cause.CONCURRENT_WRITE and not early:
        return "At this gap A's answer has begun before B starts, so there is no burst."
    if shows == Cause.OUT_OF_LOOKBACK and usage.read_tokens:
        return "Under these rules B looks back far enough, so a long turn does no harm."
    return f"Under these rules nothing is cached below {rules.min_tokens:,} tokens."


def _without_markers(lesson: _Lesson, rules: Rules) -> _Lesson:
    """The lesson in the words of a provider that caches by itself, and bills no write."""
    lifetime = f"{rules.short_ttl_s / 60:g} minutes"
    lives = (
        f"An entry lives for about {lifetime} after its last use."
        if rules.ttl_known
        else f"This provider publishes no lifetime, so {lifetime} after the last use is assumed."
    )
    texts = {
        "long_turn": (
            "This provider matches a prompt from its start, so it finds A's entry however many "
            "blocks B adds. Under Claude's rules the same turn misses.",
            "There is nothing to fix here.",
        ),
        "expiry": (
            f"{lives} Further apart than that, every request pays the full price.",
            "Closer together, each read renews the entry.",
        ),
        "cold_burst": (
            "A prompt can be read only once it has been computed, which here takes two seconds. "
            "Requests that start together each pay the full price.",
            lesson.fix,
        ),
        "lifetimes": (
            f"This model has no lifetime to buy. {lives} Move the gap, and watch the cost jump.",
            "Only a shorter gap helps here.",
        ),
    }
    text, fix = texts.get(lesson.name, (lesson.lesson, lesson.fix))
    title = "One lifetime" if lesson.name == "lifetimes" else lesson.title
    return lesson._replace(title=title, lesson=text, fix=fix)


def _timestamp() -> _Lesson:
    times = [f"The time is 2026-03-02T09:{clock}Z." for clock in ("14:05", "14:35")]
    at_the_top = [
        _request([_turn("user", question)], system=[_text(time), _text(_HANDBOOK, "5m")])
        for time, question in zip(times, _QUESTIONS, strict=True)
    ]
    at_the_end = [
        _request([_turn("user", time, question)])
        for time, question in zip(times, _QUESTIONS, strict=True)
    ]
    return _Lesson(
        "timestamp",
        "A timestamp at the top",
        "A prompt is reused from its start up to the first thing that changed. With the time "
        "ahead of the handbook, every request pays for the handbook again and none reads it.",
        "The time now comes after the handbook, where it can change freely.",
        Cause.SYSTEM_CHANGED,
        _Pair(at_the_top[0], at_the_top[1]),
        _Pair(at_the_end[0], at_the_end[1]),
    )


def _key_order() -> _Lesson:
    first, second = _two_questions()
    reordered = _tool("track_parcel", "Find where a parcel is.", "postcode", "parcel_id")
    return _Lesson(
        "key_order",
        "Reordered keys",
        "The model reads a tool's schema as text, so the same keys in another order are another "
        "prompt. Tools come first, so all that follows them is lost too.",
        "Both requests now write the schema's keys in one order.",
        Cause.TOOLS_CHANGED,
        _Pair(first, {**second, "tools": [reordered, *_TOOLS[1:]]}),
        _Pair(first, second),
    )


def _long_turn() -> _Lesson:
    opening = "Check each of these delivery notes against the handbook."
    first = _request([_turn("user", _text(opening, "5m"))], system=[_text(_HANDBOOK)])

    def second(*marked: int) -> Body:
        notes = [
            _text(f"Note {n}: left with a neighbour.", "5m" if n in marked else None)
            for n in range(1, 25)
        ]
        history = [_turn("user", opening), _turn("assistant", "Send them over.")]
        return _request([*history, _turn("user", *notes)], system=[_text(_HANDBOOK)])

    return _Lesson(
        "long_turn",
        "A 25-block turn",
        "A marker looks back 20 blocks for an earlier entry. B adds 25 at once, so A's entry is "
        "alive and matches, but lies out of reach.",
        "A second marker, part of the way through the turn, reaches back to A's entry.",
        Cause.OUT_OF_LOOKBACK,
        _Pair(first, second(24)),
        _Pair(first, second(12, 24)),
    )


def _expiry(ttl_s: int) -> _Lesson:
    return _Lesson(
        "expiry",
        "Expiry and renewal",
        f"An entry lives for {ttl_s / 60:g} minutes from the start of the last request that used "
        "it. Further apart than that, every request pays for it again.",
        "Closer together, each read renews the entry for free, and one write serves them all.",
        Cause.EXPIRED,
        _Pair(*_two_questions(), gap_s=ttl_s + 60, sends=6),
        _Pair(*_two_questions(), gap_s=ttl_s * 4 // 5, sends=6),
    )


def _cold_burst() -> _Lesson:
    return _Lesson(
        "cold_burst",
        "A cold burst",
        "An entry can be read only once its writer has begun to answer, which here takes two "
        "seconds. Requests that start together each pay for the write.",
        "The others wait for the first token of the first request, and then read.",
        Cause.CONCURRENT_WRITE,
        _Pair(*_two_questions(), gap_s=0, sends=8),
        _Pair(*_two_questions(), gap_s=3, sends=8),
    )


def _fork() -> _Lesson:
    history = [
        _turn("user", _QUESTIONS[0]),
        _turn("assistant", "It left Bristol at 11:30 and is due tomorrow."),
        _turn("user", _text("And if nobody is home?", "5m")),
    ]
    answer = _turn("assistant", "We try once more, then return it to the depot.")
    fork = _request([*history, answer, _turn("user", "Sum up this chat. Use no refund tool.")])
    return _Lesson(
        "fork",
        "A fork's tools",
        "A side task, such as a summary, can read its parent's whole history. This one drops a "
        "tool that it does not need, and so shares almost nothing.",
        "The fork keeps its parent's tools, and says in its last message which to leave alone.",
        Cause.TOOLS_CHANGED,
        _Pair(_request(history), {**fork, "tools": _TOOLS[:1]}),
        _Pair(_request(history), fork),
    )


def _lifetimes(ttl_s: int) -> _Lesson:
    return _Lesson(
        "lifetimes",
        "5m against 1h",
        "A one-hour write costs more than a five-minute one, and pays when pauses outlast five "
        "minutes. Move the gap and the number of requests, and watch the costs cross.",
        "When pauses outlast the short lifetime, one dearer write replaces many cheaper ones.",
        Cause.EXPIRED,
        _Pair(*_two_questions(), gap_s=2 * ttl_s, sends=6),
        _Pair(*_two_questions("1h"), gap_s=2 * ttl_s, sends=6),
    )


def _two_questions(ttl: str = "5m") -> tuple[Body, Body]:
    system = [_text(_HANDBOOK, ttl)]
    first, second = (_request([_turn("user", each)], system=system) for each in _QUESTIONS)
    return first, second


def _request(messages: list[Body], system: list[Body] | None = None) -> Body:
    system = system or [_text(_HANDBOOK, "5m")]
    return {
        "system": system,
        "messages": messages,
        "tools": _TOOLS,
        "max_tokens": 500,
    }


def _turn(role: str, *blocks: str | Body) -> Body:
    return {"role": role, "content": [_text(b) if isinstance(b, str) else b for b in blocks]}


def _text(text: str, ttl: str | None = None) -> Body:
    marker = {"cache_control": {"type": "ephemeral", "ttl": ttl}} if ttl else {}
    return {"type": "text", "text": text, **marker}


def _tool(name: str, description: str, *fields: str) -> Body:
    schema = {"type": "object", "properties": {field: {"type": "string"} for field in fields}}
    return {"name": name, "description": description, "input_schema": schema}


_QUESTIONS = ("Where is parcel 4471?", "Can I send a cheese from Derby?")
_TOOLS = [
    _tool("track_parcel", "Find where a parcel is.", "parcel_id", "postcode"),
    _tool("refund", "Refund the postage of a late parcel.", "parcel_id", "reason"),
]
