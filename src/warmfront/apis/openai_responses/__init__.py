"""OpenAI's Responses API."""

from functools import partial

from warmfront.apis.api import Api, Dialect, Markers, Provider, Route
from warmfront.apis.openai_chat.blocks import BREAKPOINT
from warmfront.apis.openai_chat.markers import add_marker
from warmfront.apis.openai_chat.response import error_body
from warmfront.apis.openai_chat.routed import add_to_responses
from warmfront.apis.openai_responses import bill, request, response
from warmfront.prompt.model import THIRTY_MINUTES_S, TWELVE_HOURS_S

RESPONSES = Api(
    dialect=Dialect.OPENAI_RESPONSES,
    provider=Provider.OPENAI,
    routes=(
        Route("/responses", Provider.OPENAI),
        Route("/responses/compact", Provider.OPENAI, answers=False),
    ),
    recognises=request.recognises,
    parse=request.parse_responses,
    markers=Markers(
        BREAKPOINT, (THIRTY_MINUTES_S, TWELVE_HOURS_S), partial(add_marker, "input_text")
    ),
    routed_markers=Markers("cache_control", (THIRTY_MINUTES_S, THIRTY_MINUTES_S), add_to_responses),
    openrouter_markers=Markers(
        BREAKPOINT, (THIRTY_MINUTES_S, THIRTY_MINUTES_S), partial(add_marker, "input_text")
    ),
    ping_body=request.ping_body,
    read_bill=bill.read_bill,
    whole=response.whole,
    stream=response.stream,
    error_body=error_body,
)
