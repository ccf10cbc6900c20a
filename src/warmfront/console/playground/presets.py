"""The lessons. Each is a mistake, and the same requests with the mistake put right."""

import json
from typing import Any, NamedTuple

from warmfront.console.playground.scenario import Scenario

Body = dict[str, Any]

MODEL = "claude-sonnet-4-6"
_DEPOTS = ("Aberdeen", "Bristol", "Cardiff", "Derby", "Exeter", "Falkirk", "Glasgow", "Hull")
_SERVICES = ("economy", "standard", "express", "chilled", "fragile")
# Long enough to pass the model's minimum by itself.
_HANDBOOK = "You answer questions for a parcel carrier. Follow this handbook. " + " ".join(
    f"From {depot}, {service} parcels leave at {8 + row + column}:30, may weigh up to "
    f"{5 * (column + 1)} kg, and are refunded in full when more than {5 - column} working days "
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


def presets() -> list[Preset]:
    lessons = (_timestamp, _key_order, _long_turn, _expiry, _cold_burst, _fork, _lifetimes)
    return [lesson() for lesson in lessons]


def _timestamp() -> Preset:
    times = [f"The time is 2026-03-02T09:{clock}Z." for clock in ("14:05", "14:35")]
    at_the_top = [
        _request([_turn("user", question)], system=[_text(time), _text(_HANDBOOK, "5m")])
        for time, question in zip(times, _QUESTIONS, strict=True)
    ]
    at_the_end = [
        _request([_turn("user", time, question)])
        for time, question in zip(times, _QUESTIONS, strict=True)
    ]
    return Preset(
        "timestamp",
        "A timestamp at the top",
        "A prompt is reused from its start up to the first thing that changed. With the time "
        "ahead of the handbook, every request pays to write the handbook and none reads it.",
        "The time now comes after the marker, where it can change freely.",
        _scenario(*at_the_top),
        _scenario(*at_the_end),
    )


def _key_order() -> Preset:
    first, second = _two_questions()
    reordered = _tool("track_parcel", "Find where a parcel is.", "postcode", "parcel_id")
    return Preset(
        "key_order",
        "Reordered JSON keys",
        "The model reads a tool's schema as text, so the same keys in another order are another "
        "prompt. Tools come first, so all that follows them is lost too.",
        "Both requests now write the schema's keys in one order.",
        _scenario(first, {**second, "tools": [reordered, *_TOOLS[1:]]}),
        _scenario(first, second),
    )


def _long_turn() -> Preset:
    opening = "Check each of these delivery notes against the handbook."
    first = _request([_turn("user", _text(opening, "5m"))], system=[_text(_HANDBOOK)])

    def second(*marked: int) -> Body:
        notes = [
            _text(f"Note {n}: left with a neighbour.", "5m" if n in marked else None)
            for n in range(1, 25)
        ]
        history = [_turn("user", opening), _turn("assistant", "Send them over.")]
        return _request([*history, _turn("user", *notes)], system=[_text(_HANDBOOK)])

    return Preset(
        "long_turn",
        "A 25-block turn",
        "A marker looks back 20 blocks for an earlier entry. B adds 25 at once, so A's entry is "
        "alive and matches, but lies out of reach.",
        "A second marker, part of the way through the turn, reaches back to A's entry.",
        _scenario(first, second(24)),
        _scenario(first, second(12, 24)),
    )


def _expiry() -> Preset:
    return Preset(
        "expiry",
        "Expiry and renewal",
        "An entry lives for five minutes from the start of the last request that used it. Six "
        "minutes apart, every request writes it again.",
        "Four minutes apart, each read renews the entry for free, and one write serves them all.",
        _scenario(*_two_questions(), gap_s=360, sends=6),
        _scenario(*_two_questions(), gap_s=240, sends=6),
    )


def _cold_burst() -> Preset:
    return Preset(
        "cold_burst",
        "A cold burst",
        "An entry can be read only once its writer has begun to answer, which here takes two "
        "seconds. Requests that start together each pay for the write.",
        "The others wait for the first token of the first request, and then read.",
        _scenario(*_two_questions(), gap_s=0, sends=8),
        _scenario(*_two_questions(), gap_s=3, sends=8),
    )


def _fork() -> Preset:
    history = [
        _turn("user", _QUESTIONS[0]),
        _turn("assistant", "It left Bristol at 11:30 and is due tomorrow."),
        _turn("user", _text("And if nobody is home?", "5m")),
    ]
    answer = _turn("assistant", "We try once more, then return it to the depot.")
    fork = _request([*history, answer, _turn("user", "Sum up this chat. Use no refund tool.")])
    return Preset(
        "fork",
        "A fork rebuilds its tools",
        "A side task, such as a summary, can read its parent's whole history. This one drops a "
        "tool that it does not need, and so shares almost nothing.",
        "The fork keeps its parent's tools, and says in its last message which to leave alone.",
        _scenario(_request(history), {**fork, "tools": _TOOLS[:1]}),
        _scenario(_request(history), fork),
    )


def _lifetimes() -> Preset:
    return Preset(
        "lifetimes",
        "5m against 1h",
        "A one-hour write costs more than a five-minute one, and pays when pauses outlast five "
        "minutes. Move the gap and the number of requests, and watch the costs cross.",
        "With requests ten minutes apart, one dearer write replaces many cheaper ones.",
        _scenario(*_two_questions(), gap_s=600, sends=6),
        _scenario(*_two_questions("1h"), gap_s=600, sends=6),
    )


def _scenario(first: Body, second: Body, *, gap_s: float = 30, sends: int = 2) -> Scenario:
    return Scenario((json.dumps(first, indent=2), json.dumps(second, indent=2)), gap_s, sends)


def _two_questions(ttl: str = "5m") -> list[Body]:
    system = [_text(_HANDBOOK, ttl)]
    return [_request([_turn("user", question)], system=system) for question in _QUESTIONS]


def _request(messages: list[Body], system: list[Body] | None = None) -> Body:
    system = system or [_text(_HANDBOOK, "5m")]
    return {
        "model": MODEL,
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
