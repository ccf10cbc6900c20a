"""`/metrics` and `/console`. Mount them before any catch-all, and inside `BrowserGuard`."""

import logging
import sqlite3
from collections.abc import Awaitable, Callable, Iterable
from functools import cache, partial
from typing import Any

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from warmfront.apis.anthropic.response import error_body
from warmfront.apis.api import Provider
from warmfront.apis.errors import ApiError
from warmfront.cache.catalog import Catalog
from warmfront.console.access import Access, Viewer
from warmfront.console.playground.editing import TypingError
from warmfront.console.playground.outcome import play
from warmfront.console.playground.presets import presets
from warmfront.console.playground.scenario import MAX_SCENARIO_BYTES, read_scenario
from warmfront.console.sources import Console, ConsoleQuery, LiveConsole
from warmfront.errors import InputError
from warmfront.monitor import keys
from warmfront.monitor.recorder import Monitor
from warmfront.prompt.jsontext import encode
from warmfront.report.html.page import Page, build_page
from warmfront.web.guard import is_loopback

_PRIVATE = {
    "cache-control": "no-store",
    "content-security-policy": "default-src 'none'; frame-ancestors 'none'",
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "no-referrer",
    "x-content-type-options": "nosniff",
    "x-frame-options": "DENY",
}
_CHALLENGE = {"www-authenticate": 'Bearer realm="warmfront"'}
_METHODS = ["GET", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"]

_Handler = Callable[[Request, Viewer], Awaitable[Response]]

_log = logging.getLogger(__name__)


def routes(
    monitor: Monitor,
    *,
    bound_host: str = "127.0.0.1",
    workspace_of: Callable[[str], str | None] | None = None,
) -> list[Route]:
    """The routes of a server or a proxy.

    A server with keys of its own passes `workspace_of`. Its workspaces are then strangers to each
    other even on one machine, so the console asks for a key on loopback too.
    """
    console = LiveConsole(monitor)
    chosen_key = keys.from_environment(keys.ADMIN_KEY_VARIABLE)
    key_file = monitor.state_dir / "admin-key"
    local = is_loopback(bound_host) and chosen_key is None
    access = Access(
        admin_key=chosen_key or keys.from_file(key_file),
        workspace_of=workspace_of or console.workspace_of,
        open_console=local and workspace_of is None,
        open_metrics=local,
    )
    if chosen_key is None and not access.open_console:
        _log.info("The console's admin key is in %s", key_file)

    async def metrics(request: Request, viewer: Viewer) -> Response:
        if viewer.only_workspace is not None:
            return _error(403, "The metrics cover every workspace, so they need the admin key.")
        body = await run_in_threadpool(generate_latest, monitor.metrics.registry)
        return Response(body, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return [
        Route("/metrics", _guard(metrics, access.metrics_viewer)),
        *_console_routes(console, access, monitor.catalog),
    ]


def console_routes(
    console: Console, *, bound_host: str = "127.0.0.1", catalog: Catalog | None = None
) -> list[Route]:
    """The console alone, with no server behind it."""
    key = keys.from_environment(keys.ADMIN_KEY_VARIABLE)
    if key is None and not is_loopback(bound_host):
        raise InputError(f"off loopback the console needs a key: set {keys.ADMIN_KEY_VARIABLE}.")
    access = Access(key, lambda _: None, open_console=key is None, open_metrics=False)
    return _console_routes(console, access, catalog or Catalog())


def _console_routes(console: Console, access: Access, catalog: Catalog) -> list[Route]:
    html, policy = _page()
    headers = _PRIVATE | {"content-security-policy": f"{policy}; frame-ancestors 'none'"}

    async def page(request: Request) -> Response:
        # The page holds no data, and is what asks for the key.
        try:
            viewer = await run_in_threadpool(access.console_viewer, request.headers)
        except (sqlite3.Error, InputError):
            viewer = None
        if viewer is None:
            return HTMLResponse(html, 401, headers | _CHALLENGE)
        return HTMLResponse(html, headers=headers)

    async def overview(request: Request, viewer: Viewer) -> Response:
        return _json(await run_in_threadpool(console.overview, _query(request, viewer)))

    async def misses(request: Request, viewer: Viewer) -> Response:
        finding = request.query_params.get("finding", "")
        return _json(await run_in_threadpool(console.misses, _query(request, viewer), finding))

    async def breakdown(request: Request, viewer: Viewer) -> Response:
        by, sort = (request.query_params.get(name, "") for name in ("by", "sort"))
        return _json(await run_in_threadpool(console.breakdown, _query(request, viewer), by, sort))

    async def conversations(request: Request, viewer: Viewer) -> Response:
        packed = await run_in_threadpool(console.conversations)
        if packed is None:
            return await _not_found(request, viewer)
        return Response(packed, media_type="application/json")

    def route(path: str, handler: _Handler, methods: Iterable[str] = ("GET",)) -> Route:
        return Route(path, _guard(handler, access.console_viewer), methods=list(methods))

    return [
        Route("/console", page),
        Route("/console/", page),
        route("/console/api/overview", overview),
        route("/console/api/misses", misses),
        route("/console/api/breakdown", breakdown),
        route("/console/api/conversations", conversations),
        route("/console/api/presets", partial(_presets, catalog)),
        route("/console/api/playground", partial(_playground, catalog), ["POST"]),
        # Left to a proxy's catch-all, a slip in a path would carry the admin key upstream.
        route("/console/{rest:path}", _not_found, _METHODS),
    ]


def _guard(
    handler: _Handler, identify: Callable[[Headers], Viewer | None]
) -> Callable[[Request], Awaitable[Response]]:
    async def endpoint(request: Request) -> Response:
        try:
            viewer = await run_in_threadpool(identify, request.headers)
            response = _refusal() if viewer is None else await handler(request, viewer)
        except InputError as error:
            response = _error(400, str(error))
        except sqlite3.Error as error:
            response = _error(503, f"The ledger cannot be read: {error}.")
        response.headers.update(_PRIVATE)
        return response

    return endpoint


@cache
def _page() -> Page:
    styles = ("console/styles/console.css", "console/styles/playground.css")
    return build_page("console/scripts/console.js", styles, connect_to="'self'")


async def _presets(catalog: Catalog, request: Request, viewer: Viewer) -> Response:
    if (name := request.query_params.get("rules", Provider.ANTHROPIC)) not in list(Provider):
        raise InputError(f"rules must be one of: {', '.join(Provider)}.")
    return _json({"presets": [preset._asdict() for preset in presets(Provider(name), catalog)]})


async def _playground(catalog: Catalog, request: Request, viewer: Viewer) -> Response:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_SCENARIO_BYTES:
            limit = f"{MAX_SCENARIO_BYTES // 10**6} MB"
            raise InputError(f"The playground takes {limit}. Use `warmfront diff` for more.")
    try:
        # Off the event loop, which may be carrying live traffic.
        return _json(await run_in_threadpool(play, read_scenario(bytes(body)), catalog))
    except TypingError as error:
        return _json(error_body(ApiError(400, str(error))) | {"place": error.place}, 400)


async def _not_found(request: Request, viewer: Viewer) -> Response:
    return _error(404, "The console has no such route.")


def _query(request: Request, viewer: Viewer) -> ConsoleQuery:
    window, model, workspace = (
        request.query_params.get(name) or None for name in ("window", "model", "workspace")
    )
    return ConsoleQuery(window, model, workspace, viewer.only_workspace)


def _refusal() -> Response:
    response = _error(
        401,
        f"This needs the admin key: the value of {keys.ADMIN_KEY_VARIABLE}, or else the file "
        "admin-key in the state folder. A workspace's own key opens the console on that workspace.",
    )
    response.headers.update(_CHALLENGE)
    return response


def _error(status: int, message: str) -> Response:
    return _json(error_body(ApiError(status, message)), status)


def _json(value: Any, status: int = 200) -> Response:
    return Response(encode(value), status, media_type="application/json")
