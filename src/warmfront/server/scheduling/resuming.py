"""Where a job resumes: as far on as its hit allows, or further, from a spare.

A spare changes the work and nothing else. The job makes the same entries as it would without one,
and they are charged for the same pages. So a spare is passed over where that could not be.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from warmfront.cache.lookup import Prefix, Write
from warmfront.engine.base import Engine, EngineInfo, State
from warmfront.server.cuts import snapshot_point
from warmfront.server.jobs import Job
from warmfront.server.store.entries import Store
from warmfront.server.store.segments import SEGMENT_TOKENS, Segment
from warmfront.server.store.tiers import Stored

LEAST_SAVING_TOKENS = 128
"""Neither a recurrent snapshot nor a wait for another job is worth it for fewer."""


class Resumption(NamedTuple):
    source: State | None
    length: int
    """How much of `source` to use."""
    segments: Sequence[Segment]
    """What to add to that from disk."""
    reused_tokens: int
    writes: Sequence[Write]
    base: tuple[Stored, int] | None
    """The entry that it would resume from without spares, and how much of that it would use."""
    passed: Mapping[int, State]
    """By length, recurrent snapshots for the entries that end before `length`."""


def plan_resumption(job: Job, hit: Prefix | None, store: Store, info: EngineInfo) -> Resumption:
    base, length, segments = _from_entries(job, hit, store, info)
    reached = hit.tokens if hit and segments else length
    writes = sorted([*job.writes, *_parting(job, length, hit, store, info)])
    source, reused = base.state if base else None, resume_at(job, reached)
    plain = Resumption(
        source, length, segments, reused, writes, (base, length) if base else None, {}
    )

    ends = [reached] if segments else []
    ends += [w.prefix.tokens for w in writes if w.prefix.tokens > reached]
    most, passed = resume_at(job, job.computed_tokens), {}
    while job.scoring is None and (found := store.spares.find(job.scope, job.tokens, most)):
        spare, most = found
        shared_pages = source.pages[: length // info.page_tokens] if source else []
        if most < reached + (not segments) or spare.pages[: len(shared_pages)] != shared_pages:
            break
        for end in (end for end in ends if end < most and info.recurrent_pages):
            other, other_length = store.spares.find(job.scope, job.tokens, end) or (spare, 0)
            if other_length < end or other.pages != spare.pages[: len(other.pages)]:
                most = end
                break
            passed[end] = other
        else:
            passed = {end: state for end, state in passed.items() if end < most}
            return Resumption(spare, most, (), most, writes, plain.base, passed)
    return plain


def spare_points(job: Job, reused_tokens: int, store: Store, info: EngineInfo) -> set[int]:
    """Where to keep a job's work. Recurrent snapshots are large, so each must save some work."""
    if store.spares.strict:
        return set()
    if not info.recurrent_pages:
        return {job.computed_tokens}
    most = resume_at(job, job.computed_tokens)
    parting = snapshot_point(store.spares.closest(job.scope, job.tokens, most)[1], info)
    points = [reused_tokens]
    for point in sorted({parting, *job.likely_ends}):
        if points[-1] + LEAST_SAVING_TOKENS <= point <= most:
            points.append(point)
    return set(points[1:])


def resume_at(job: Job, reusable_tokens: int) -> int:
    """A reply needs the logits of the prompt's last token, so that one always runs."""
    return min(reusable_tokens, len(job.tokens.ids) - (job.max_tokens > 0))


def open_at(engine: Engine, source: State | None, length: int) -> State:
    if source is None or length == 0:
        return engine.open()
    start = engine.snapshot(source, length)
    try:
        return engine.open(start)
    finally:
        engine.close(start)


def _from_entries(
    job: Job, hit: Prefix | None, store: Store, info: EngineInfo
) -> tuple[Stored | None, int, Sequence[Segment]]:
    """The entry in memory to continue, how much of it to use, and what to add from disk."""
    stored = hit and store.find(hit.key)
    if not hit or not stored:
        return None, 0, ()
    # A recurrent state cannot step back for the last token's logits.
    overshoots = info.recurrent_pages and resume_at(job, hit.tokens) < hit.tokens
    if stored.state and not overshoots:
        return stored, resume_at(job, hit.tokens), ()
    shorter = (prefix for prefix in job.candidates if prefix.tokens < hit.tokens)
    nearest, length = store.nearest_in_memory(shorter) or (None, 0)
    if overshoots:
        return nearest, length, ()
    length -= length % SEGMENT_TOKENS
    return (
        nearest,
        length,
        [each for each in stored.copied_segments if each.lies_in(length, hit.tokens)],
    )


def _parting(
    job: Job, resumed_tokens: int, hit: Prefix | None, store: Store, info: EngineInfo
) -> list[Write]:
    """An entry where this prompt parts from an earlier one, if it cannot resume there yet."""
    if not info.recurrent_pages or not job.aliases:
        return []
    shared = next((one for one in job.candidates if store.has_seen(one.key)), None)
    if not shared or any(write.prefix == shared for write in job.writes):
        return []
    saving = shared.tokens - max(resumed_tokens, hit.tokens if hit else 0)
    return [Write(shared, job.rules.short_ttl_s)] if saving >= LEAST_SAVING_TOKENS else []
