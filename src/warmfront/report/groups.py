"""Who and when: totals by workspace, model, conversation, project, day or cause."""

from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from typing import NamedTuple

from warmfront.diagnosis.results import Diagnosis, Verdict
from warmfront.diagnosis.totals import Totals
from warmfront.errors import InputError


class Group(NamedTuple):
    key: str
    """Empty where the log does not say."""
    label: str
    """What its owner knows it by."""
    totals: Totals


def _utc(time_s: float | None, spelling: str) -> str:
    return "" if time_s is None else datetime.fromtimestamp(time_s, UTC).strftime(spelling)


def _cause(each: Diagnosis) -> str:
    is_clear = (verdict := each.verdict) in (Verdict.HIT, Verdict.NEW)
    return each.miss.cause.value if each.miss else "none" if is_clear else verdict.value


def _session(each: Diagnosis) -> str:
    """An agent's readers number the threads that a rewind or a compaction starts."""
    return each.conversation.partition("#")[0] if each.client else each.conversation


GROUPINGS: dict[str, Callable[[Diagnosis], str]] = {
    "workspace": lambda each: each.workspace,
    "model": lambda each: each.model,
    "conversation": _session,
    "project": lambda each: each.project,
    "day": lambda each: _utc(each.start_s, "%Y-%m-%d"),
    "cause": _cause,
    "verdict": lambda each: each.verdict.value,
}


def group_by(diagnoses: Iterable[Diagnosis], by: str) -> list[Group]:
    """Days come in order, and other groups dearest first. They add up to the totals."""
    if by not in GROUPINGS:
        raise InputError(f"cannot group by {by!r}. Use {', '.join(GROUPINGS)}.")
    key_of, of_conversations = GROUPINGS[by], by == "conversation"
    groups: dict[tuple[str, str], Group] = {}
    for each in diagnoses:
        key = key_of(each)
        # Two workspaces may use one id.
        place = each.workspace if of_conversations else "", key
        if (group := groups.get(place)) is None:
            label = conversation_label(each) if of_conversations else key or "(not logged)"
            group = groups[place] = Group(key, label, Totals())
        group.totals.add(each)
    if by == "day":
        return sorted(groups.values(), key=lambda group: group.key)
    return sorted(groups.values(), key=lambda g: (-g.totals.cost_usd, -g.totals.prompt_tokens))


def conversation_label(first: Diagnosis) -> str:
    """Its project, or else its id, and when its first request began."""
    subagent = "(subagent)" if first.client == "claude-code" and "/" in first.conversation else ""
    name = first.project or " ".join(filter(None, (first.workspace, first.conversation)))
    return " ".join(filter(None, (name, _utc(first.start_s, "%Y-%m-%d %H:%M"), subagent)))
