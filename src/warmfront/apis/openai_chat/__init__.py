"""OpenAI's Chat Completions API, which most routers speak too."""

from functools import partial

from warmfront.apis.anthropic import MESSAGES
from warmfront.apis.api import Api, Dialect, Markers, Provider, Route
from warmfront.apis.openai_chat import bill, request, response, routed
from warmfront.apis.openai_chat.blocks import BREAKPOINT
from warmfront.apis.openai_chat.markers import add_marker
from warmfront.prompt.model import FIVE_MINUTES_S, ONE_HOUR_S, THIRTY_MINUTES_S, TWELVE_HOURS_S

CHAT = Api(
    dialect=Dialect.OPENAI_CHAT,
    provider=Provider.OPENAI,
    routes=(
        Route("/chat/completions", Provider.OPENAI),
        # Ollama's own route, whose requests have the same shape.
        Route("/api/chat", Provider.OPENAI, answers=False),
    ),
    recognises=request.recognises,
    parse=request.parse_chat,
    markers=Markers(BREAKPOINT, (THIRTY_MINUTES_S, TWELVE_HOURS_S), partial(add_marker, "text")),
    routed_markers=Markers("cache_control", (FIVE_MINUTES_S, ONE_HOUR_S), routed.add_to_chat),
    openrouter_markers=MESSAGES.markers,
    read_bill=bill.read_bill,
    whole=response.whole,
    stream=response.stream,
    error_body=response.error_body,
)
