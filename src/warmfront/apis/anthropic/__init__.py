"""Anthropic's Messages API, which Vertex and Bedrock's InvokeModel also speak."""

from warmfront.apis.anthropic import bill, markers, prewarm, request, response
from warmfront.apis.api import Api, Dialect, Markers, Provider, Route
from warmfront.apis.frames import sse
from warmfront.prompt.model import FIVE_MINUTES_S, ONE_HOUR_S

MESSAGES = Api(
    dialect=Dialect.MESSAGES,
    provider=Provider.ANTHROPIC,
    routes=(
        Route("/messages", Provider.ANTHROPIC),
        Route("/anthropic/models/(?!count-tokens).+:(?:stream)?rawpredict", Provider.ANTHROPIC),
        Route("/model/.+/invoke(?:-with-response-stream)?", Provider.BEDROCK, any_dialect=True),
    ),
    recognises=lambda body: "anthropic_version" in body,
    parse=request.parse_messages,
    markers=Markers("cache_control", (FIVE_MINUTES_S, ONE_HOUR_S), markers.add_marker),
    ping_body=prewarm.ping_body,
    read_bill=bill.read_bill,
    whole=response.whole,
    stream=response.stream,
    keep_alive=sse({"type": "ping"}, "ping"),
    error_body=response.error_body,
)
