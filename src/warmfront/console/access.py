"""Who may see the console and the metrics, and how much."""

import hmac
from collections.abc import Callable
from typing import NamedTuple

from starlette.datastructures import Headers

from warmfront.web.keys import presented_key

# A reverse proxy on this machine connects from loopback on behalf of anyone.
_FORWARDING_HEADERS = (
    "forwarded",
    "via",
    "x-forwarded-for",
    "x-forwarded-host",
    "x-forwarded-proto",
    "x-real-ip",
)


class Viewer(NamedTuple):
    only_workspace: str | None = None
    """None for one who may see every workspace."""


class Access(NamedTuple):
    admin_key: str | None
    workspace_of: Callable[[str], str | None]
    open_console: bool
    open_metrics: bool
    """Whether a direct viewer with no key counts as the admin."""

    def console_viewer(self, headers: Headers) -> Viewer | None:
        """A key that is presented decides alone: a wrong one never falls back to open access."""
        if key := presented_key(headers):
            return self._holder_of(key)
        return Viewer() if self.open_console and _is_direct(headers) else None

    def metrics_viewer(self, headers: Headers) -> Viewer | None:
        if self.open_metrics and _is_direct(headers):
            return Viewer()
        return self._holder_of(key) if (key := presented_key(headers)) else None

    def _holder_of(self, key: str) -> Viewer | None:
        if self.admin_key and hmac.compare_digest(key.encode(), self.admin_key.encode()):
            return Viewer()
        workspace = self.workspace_of(key)
        return None if workspace is None else Viewer(workspace)


def _is_direct(headers: Headers) -> bool:
    return not any(name in headers for name in _FORWARDING_HEADERS)
