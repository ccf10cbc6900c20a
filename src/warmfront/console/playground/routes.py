"""The playground's routes. Whoever mounts them checks keys and answers `InputError`."""

import msgspec
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from warmfront.console.playground.outcome import play
from warmfront.console.playground.presets import presets
from warmfront.console.playground.scenario import MAX_SCENARIO_BYTES, read_scenario
from warmfront.errors import InputError
from warmfront.prompt.jsontext import encode


def routes() -> list[Route]:
    return [
        Route("/console/api/presets", _presets),
        Route("/console/api/playground", _playground, methods=["POST"]),
    ]


async def _presets(request: Request) -> Response:
    listing = {"presets": [preset._asdict() for preset in presets()]}
    return Response(msgspec.json.encode(listing), media_type="application/json")


async def _playground(request: Request) -> Response:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_SCENARIO_BYTES:
            limit = f"{MAX_SCENARIO_BYTES // 10**6} MB"
            raise InputError(f"The playground takes {limit}. Use `warmfront diff` for more.")
    # Off the event loop, which may be carrying live traffic.
    outcome = await run_in_threadpool(play, read_scenario(bytes(body)))
    return Response(encode(outcome), media_type="application/json")
