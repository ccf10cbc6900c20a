"""Bedrock's Converse API."""

from warmfront.apis.api import Api, Dialect, Markers, Provider, Route
from warmfront.apis.converse import bill, request, response
from warmfront.prompt.model import FIVE_MINUTES_S, ONE_HOUR_S

CONVERSE = Api(
    dialect=Dialect.CONVERSE,
    provider=Provider.BEDROCK,
    routes=(Route("/converse(?:-stream)?", Provider.BEDROCK),),
    recognises=request.recognises,
    parse=request.parse_converse,
    markers=Markers("cachePoint", (FIVE_MINUTES_S, ONE_HOUR_S), request.add_marker),
    read_bill=bill.read_bill,
    whole=response.whole,
    stream=response.stream,
    stream_type="application/vnd.amazon.eventstream",
    keep_alive=b"",
    error_body=response.error_body,
)
