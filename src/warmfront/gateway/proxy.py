"""The reverse proxy: an ASGI application in front of one upstream, or several by name."""

from collections.abc import Mapping

from starlette.applications import Starlette
from starlette.requests import Request as WebRequest
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send
from yarl import URL

from warmfront.console.routes import routes
from warmfront.gateway.pipeline import Pipeline
from warmfront.gateway.relay import Relay, refuse
from warmfront.gateway.upstream import SILENCE_TIMEOUT_S, Target
from warmfront.web.guard import BrowserGuard

_OWN_PATHS = ("/health", "/metrics", "/console")


def proxy_app(
    url: URL | Mapping[str, Target],
    pipeline: Pipeline,
    *,
    bound_host: str = "127.0.0.1",
    silence_timeout_s: float = SILENCE_TIMEOUT_S,
) -> ASGIApp:
    """Relay everything to `url`, but for `/health`, `/metrics` and `/console`.

    A mapping serves each target under `/NAME`, or under every path if its name is empty.
    """
    targets = {"": Target(url)} if isinstance(url, URL) else url
    names = ", ".join(f"/{name}" for name in targets)
    return reverse_proxy(
        targets,
        Relay(pipeline, silence_timeout_s=silence_timeout_s),
        bound_host,
        not_found=f"the base URL must end in a provider's name: {names}",
    )


def reverse_proxy(
    targets: Mapping[str, Target], relay: Relay, bound_host: str, *, not_found: str
) -> ASGIApp:
    console = routes(relay.pipeline.monitor, bound_host=bound_host)
    pages = Starlette(routes=[Route("/health", _health), *console], lifespan=relay.lifespan)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or _is_own(scope["path"]):
            await pages(scope, receive, send)
            return
        path = scope["raw_path"].decode("latin-1")
        name = "" if "" in targets else path[1:].partition("/")[0]
        if not path.startswith("/") or scope["method"] == "CONNECT":
            await refuse(send, 400, "the path must start with /")
        elif name not in targets:
            await refuse(send, 404, not_found)
        else:
            await relay.serve(targets[name], scope, receive, send, prefix=name and f"/{name}")

    return BrowserGuard(app, bound_host=bound_host)


async def _health(_: WebRequest) -> Response:
    return JSONResponse({"status": "ok"})


def _is_own(path: str) -> bool:
    return path in _OWN_PATHS or path.startswith("/console/")
