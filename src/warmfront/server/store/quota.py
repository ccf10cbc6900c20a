"""How much of a tier each workspace holds, when its entries share memory."""

from collections import Counter
from collections.abc import Hashable, Mapping

Units = Mapping[Hashable, int]
"""Pages or files, each with its size in bytes. No two workspaces hold the same unit."""


class Quota:
    """A unit counts once, however many entries hold it."""

    def __init__(self, capacity_bytes: int) -> None:
        self.capacity_bytes = capacity_bytes
        self.used_bytes = 0
        self._holders: Counter[Hashable] = Counter()
        self._workspace_bytes: Counter[str] = Counter()

    def extra_bytes(self, units: Units) -> int:
        return sum(size for unit, size in units.items() if unit not in self._holders)

    def fits(self, units: Units) -> bool:
        return self.used_bytes + self.extra_bytes(units) <= self.capacity_bytes

    def hold(self, workspace: str, units: Units) -> None:
        self._charge(workspace, self.extra_bytes(units))
        self._holders.update(units.keys())

    def release(self, workspace: str, units: Units) -> list[Hashable]:
        """Let go of units, and return those that nothing holds any more."""
        self._holders.subtract(units.keys())
        freed = [unit for unit in units if not self._holders[unit]]
        for unit in freed:
            del self._holders[unit]
        self._charge(workspace, -sum(units[unit] for unit in freed))
        return freed

    def must_yield(self, holder: str, claimant: str, units: Units) -> bool:
        """Whether `holder` is over its fair share, while `claimant` would stay within its own."""
        workspaces = len(self._workspace_bytes) + (claimant not in self._workspace_bytes)
        share = self.capacity_bytes / workspaces
        used = self._workspace_bytes
        return used[holder] > share and used[claimant] + self.extra_bytes(units) <= share

    def _charge(self, workspace: str, size_bytes: int) -> None:
        self.used_bytes += size_bytes
        self._workspace_bytes[workspace] += size_bytes
        if not self._workspace_bytes[workspace]:
            del self._workspace_bytes[workspace]
