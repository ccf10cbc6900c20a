"""The routes of `warmfront serve`."""

from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from warmfront.apis.anthropic import MESSAGES
from warmfront.apis.errors import ApiError
from warmfront.apis.openai_chat import CHAT
from warmfront.apis.openai_responses import RESPONSES
from warmfront.console.routes import routes as monitor_routes
from warmfront.monitor import Monitor
from warmfront.server.http import (
    completions_requests,
    messages_requests,
    openai_requests,
    responses_requests,
    tokens,
)
from warmfront.server.http.answering import Answerer
from warmfront.server.http.explaining import MISS_HEADER, REUSED_HEADER, Explainer
from warmfront.server.http.wire import error_response, json_response
from warmfront.server.http.workspaces import Workspaces
from warmfront.server.planning.request import Endpoint
from warmfront.server.service import Backend, Settings
from warmfront.web.guard import BrowserGuard

_ENDPOINTS = {
    "/messages": Endpoint(MESSAGES, "msg_", "/count_tokens", messages_requests.read),
    "/chat/completions": Endpoint(CHAT, "chatcmpl-", "/input_tokens", openai_requests.read),
    "/completions": Endpoint(CHAT, "cmpl-", None, completions_requests.read),
    "/responses": Endpoint(RESPONSES, "resp_", "/input_tokens", responses_requests.read),
}
_API_PATHS = (*_ENDPOINTS, "/models", "/health", "/tokenize", "/detokenize")


@dataclass(eq=False)
class _Generation:
    """A plain ASGI endpoint, since it must hear of a disconnect before it has a response."""

    answerer: Answerer
    endpoint: Endpoint

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.answerer.answer(self.endpoint, scope, receive, send)


def create_app(service: Backend, monitor: Monitor) -> ASGIApp:
    settings = service.settings
    workspaces = Workspaces(settings.keys, monitor.workspace_id)
    answerer = Answerer(service, workspaces, Explainer(service, monitor))
    monitor.watch_entries(service.cache_view)
    loaded = datetime.now(UTC).replace(microsecond=0)

    def card(name: str) -> dict[str, Any]:
        """One object with the fields of both SDKs."""
        return {
            "id": name,
            "type": "model",
            "display_name": service.model_name,
            "lifecycle": "active",
            "created_at": loaded,
            "max_input_tokens": service.context_tokens,
            "max_tokens": service.context_tokens,
            "max_model_len": service.context_tokens,
            "context_length": service.context_tokens,
            "object": "model",
            "created": int(loaded.timestamp()),
            "owned_by": "warmfront",
        }

    async def models(request: Request) -> Response:
        answerer.workspace_of(request)
        name = service.model_name
        page = {"has_more": False, "first_id": name, "last_id": name}
        return json_response({"object": "list", "data": [card(name)], **page})

    async def model(request: Request) -> Response:
        answerer.workspace_of(request)
        return json_response(card(request.path_params["name"]))

    async def health(request: Request) -> Response:
        if await service.is_ready():
            return json_response({"status": "ok"})
        return json_response({"status": "unavailable"}, 503)

    async def home(request: Request) -> Response:
        return RedirectResponse("console")

    workspace_of = None if settings.keys is None else workspaces.of

    def api_routes(base: str) -> list[Route]:
        return [
            *(
                Route(base + path, _Generation(answerer, each), methods=["POST"])
                for path, each in _ENDPOINTS.items()
            ),
            Route(f"{base}/responses", _refuse_websocket),
            *(
                Route(
                    base + path + x.count_path, partial(answerer.count_tokens, x), methods=["POST"]
                )
                for path, x in _ENDPOINTS.items()
                if x.count_path
            ),
            *(
                Route(f"{base}/{work.__name__}", partial(answerer.compute, work), methods=["POST"])
                for work in (tokens.tokenize, tokens.detokenize)
            ),
            Route(f"{base}/models", models),
            Route(f"{base}/models/{{name:path}}", model),
        ]

    routes = [
        *api_routes("/v1"),
        *api_routes(""),
        Route("/health", health),
        Route("/", home),
        *monitor_routes(monitor, bound_host=settings.host, workspace_of=workspace_of),
    ]
    handlers = dict.fromkeys((ApiError, HTTPException, Exception), _on_error)
    return _guarded(Starlette(routes=routes, exception_handlers=handlers), settings)


def _guarded(app: ASGIApp, settings: Settings) -> ASGIApp:
    """Pages of the allowed origins may call the API, but not read the console or the metrics."""
    closed = BrowserGuard(app, bound_host=settings.host)
    if not (origins := settings.allow_origins):
        return closed
    shared = CORSMiddleware(
        app,
        allow_origins=origins,
        allow_methods=["GET", "POST"],
        allow_headers=["*"],
        allow_private_network=True,
        expose_headers=["request-id", "retry-after", MISS_HEADER, REUSED_HEADER],
    )
    opened = BrowserGuard(shared, bound_host=settings.host, allow_origins=origins)

    async def route(scope: Scope, receive: Receive, send: Send) -> None:
        is_api = scope.get("path", "").removeprefix("/v1").startswith(_API_PATHS)
        await (opened if is_api else closed)(scope, receive, send)

    return route


async def _refuse_websocket(request: Request) -> Response:
    """On a 426 Codex falls back to HTTP at once. On anything else it retries for seconds."""
    if request.headers.get("upgrade", "").lower() == "websocket":
        raise ApiError(426, "This server has no WebSocket transport. Use POST.")
    raise ApiError(405, "Method Not Allowed")


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, error.detail)
    if not isinstance(error, ApiError):
        error = ApiError(500, "Internal server error")
    endpoint = _ENDPOINTS.get(request.url.path.removeprefix("/v1"))
    return error_response(endpoint.api if endpoint else MESSAGES, error)
