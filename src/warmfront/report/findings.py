"""Misses of one kind as one finding, and what its fix would have saved."""

from collections.abc import Sequence
from dataclasses import dataclass

from warmfront.cache.catalog import Catalog
from warmfront.diagnosis.clients import BEYOND_CONTROL, LONGER_LIFETIME, TAILORED
from warmfront.diagnosis.fixes import OR_PINGS
from warmfront.diagnosis.results import Cause, Diagnosis, FindingKey, Miss, Pattern, finding_key


@dataclass(slots=True, kw_only=True)
class Finding:
    """Misses with one cause, place and pattern."""

    key: FindingKey
    path: str | None
    """The misses' common path, with `*` for a position that varies."""
    example: Diagnosis
    """The request with the dearest miss."""
    fix: str
    requests: int = 0
    lost_tokens: int = 0
    lost_usd: float | None = None
    """Of the priced misses. None if none is priced."""
    lost_s: float | None = None
    """Of prefill, for the misses that have no price."""
    saving_usd: float | None = None
    """What the fix would have saved, less its own cost. None where that is not known."""

    @property
    def avoidable(self) -> bool:
        """Whether the user can do anything about it."""
        return self.fix not in BEYOND_CONTROL

    @property
    def cause(self) -> Cause:
        return self.key.cause

    @property
    def pattern(self) -> Pattern | None:
        return self.key.pattern


def miss_group(miss: Miss) -> tuple[FindingKey, str]:
    """Misses of one kind are still apart where different programs' settings cure them, or none."""
    return finding_key(miss), miss.fix if miss.fix in TAILORED else ""


def fix_saving_usd(
    finding: Finding, diagnoses: Sequence[Diagnosis], catalog: Catalog
) -> float | None:
    lengthens = finding.fix in LONGER_LIFETIME.values() or finding.fix.endswith(OR_PINGS)
    if finding.lost_usd is None or not lengthens:
        known = finding.avoidable and finding.cause not in (Cause.EXPIRED, Cause.UNEXPLAINED)
        return finding.lost_usd if known else None
    # The setting makes every write that remains a long one.
    saving_usd, example = finding.lost_usd, finding.example
    for each in diagnoses:
        # An agent's setting holds for all its requests, and a marker for those of one prompt.
        same = each.client == example.client and (each.client or each.model == example.model)
        if not (same and (usage := each.usage).short_write_tokens):
            continue
        if rates := catalog.rates(each.provider, each.model, each.start_s, usage.prompt_tokens):
            cured = each.miss.lost_tokens if each.miss and each.miss.fix == finding.fix else 0
            remaining = max(usage.short_write_tokens - cured, 0)
            saving_usd -= remaining * (rates.long_write - rates.short_write)
    return saving_usd


def add_miss(
    findings: dict[tuple[FindingKey, str], Finding], diagnosis: Diagnosis, miss: Miss
) -> None:
    group = miss_group(miss)
    if (finding := findings.get(group)) is None:
        finding = Finding(key=group[0], path=miss.path, example=diagnosis, fix=miss.fix)
        findings[group] = finding
    finding.requests += 1
    finding.lost_tokens += miss.lost_tokens
    if miss.lost_usd is not None:
        finding.lost_usd = (finding.lost_usd or 0.0) + miss.lost_usd
    if miss.lost_s is not None:
        finding.lost_s = (finding.lost_s or 0.0) + miss.lost_s
    if finding.path != miss.path:
        finding.path = _common_path(finding.path, miss.path)
    if _weight(miss) > _weight(finding.example.miss or miss):
        finding.example, finding.fix = diagnosis, miss.fix


def _weight(miss: Miss) -> tuple[float, int]:
    return miss.lost_usd or 0.0, miss.lost_tokens


def _common_path(first: str | None, second: str | None) -> str | None:
    steps = []
    for one, other in zip((first or "").split("."), (second or "").split("."), strict=False):
        if one != other and not other.isdigit():
            break
        steps.append(one if one == other else "*")
    return ".".join(steps) or None
