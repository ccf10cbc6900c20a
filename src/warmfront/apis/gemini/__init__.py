"""Gemini's generateContent API, and its explicit caches."""

from warmfront.apis.api import Api, Dialect, Provider, Route
from warmfront.apis.gemini import bill, request, response

GEMINI = Api(
    dialect=Dialect.GEMINI,
    provider=Provider.GEMINI,
    routes=(
        Route(":(?:stream)?generatecontent", Provider.GEMINI),
        Route("/cachedcontents", Provider.GEMINI, answers=False),
        Route("/interactions", Provider.GEMINI, any_dialect=True, answers=False),
    ),
    recognises=request.recognises,
    parse=request.parse_gemini,
    read_bill=bill.read_bill,
    whole=response.whole,
    stream=response.stream,
    error_body=response.error_body,
)
