"""One request and its response, however they were logged or observed."""

import re
from dataclasses import dataclass
from typing import Any

from warmfront.apis.api import Provider
from warmfront.apis.errors import Failure
from warmfront.apis.fields import text_at
from warmfront.apis.gemini.caches import changed_cache
from warmfront.apis.reader import Response
from warmfront.apis.self_hosted import server_of
from warmfront.apis.table import APIS, detect_dialect, find_route, model_in
from warmfront.cache.bill import Bill
from warmfront.cache.servers import SELF_HOSTED, SERVERS
from warmfront.cache.usage import Usage
from warmfront.prompt.jsontext import Fields
from warmfront.prompt.model import Prompt

_PLATFORMS = re.compile(
    r"(?P<vertex>aiplatform\.googleapis\.com|/publishers/\w+/models/)"
    r"|(?P<azure>\.azure\.com[:/])|(?P<openrouter>//openrouter\.ai[:/])"
)
_PROVIDER_NAMES = {
    **{provider.value: provider for provider in Provider},
    **dict.fromkeys(("aws", "aws.bedrock", "amazon-bedrock", "bedrock_converse"), Provider.BEDROCK),
    **dict.fromkeys(("google", "gcp.gemini", "gcp.gen_ai"), Provider.GEMINI),
}
_BEDROCK_MODEL = re.compile(r"(?:^|[./])(?:anthropic|amazon)\.")
_FAILED = 500
UNKNOWN_MODEL = "unknown"
UNIQUE_ID_CHARS = 16
"""Providers' ids are longer. A shorter one is a gateway's constant, or a counter."""


@dataclass(slots=True)
class Exchange:
    """It has a request, a bill, or both."""

    provider: Provider
    model: str
    platform: str = ""
    """Who serves the model in the provider's format, if another does: `openrouter`, `vllm`."""
    file: str = ""
    line: int = 0
    start_s: float | None = None
    """Seconds since the epoch."""
    first_token_s: float | None = None
    method: str = "POST"
    url: str | None = None
    betas: tuple[str, ...] = ()
    """The `anthropic-beta` header, sorted. No other header is kept."""
    status: int | None = None
    workspace: str = ""
    conversation: str | None = None
    loose_conversation: bool = False
    """Its writer makes up an id when it is given none, so one that comes once means nothing."""
    project: str = ""
    """What its owner knows the work by: a folder, a team or a service."""
    client: str = ""
    """The program that made the log, where a fix can name one of its settings."""
    request: dict[str, Any] | None = None
    response_id: str = ""
    bill: Bill | None = None
    stop_reason: str | None = None
    failure: Failure | None = None
    effort: str | None = None
    """The reasoning effort, where a log without bodies records it. Empty for the default."""
    prompt: Prompt | None = None
    """The request, where whoever saw it has parsed it already."""
    evicted: bool = False
    """warmfront's own server had dropped or declined an entry that this request would have read."""
    marked_on_trial: bool = False
    """Any marker under the model's minimum is warmfront's own, and so no miss."""
    record_id: str = ""
    """What its log's format knows it by, in every file that holds a copy."""
    requests: int | None = 1
    """How many it sums, if it is a row of a usage export. None if that does not say."""
    may_be_superseded: bool = False
    """Of a sum: another with its `record_id` is a later download of it, whatever the counts."""
    rewritten: bool = False
    """Its body is a tracer's view of the prompt, which leaves out the markers."""
    unjudged: str | None = None
    """Why it can show no miss, where its reader knows: a value of `Unjudged`."""

    @property
    def usage(self) -> Usage | None:
        return self.bill and self.bill.usage

    @property
    def scope(self) -> tuple[str, str]:
        """Who holds its cache, and for which workspace. No two scopes share anything."""
        platform = self.platform
        return SELF_HOSTED if platform in SERVERS else platform or self.provider, self.workspace

    @property
    def server(self) -> str:
        """The self-hosted server that answered, if one did."""
        return self.platform if self.platform in SERVERS else ""


def make_exchange(
    request: Fields | None,
    response: Response | None = None,
    *,
    url: str | None = None,
    betas: str = "",
    provider: Provider | None = None,
    status: int | None = None,
    method: str = "POST",
) -> Exchange:
    """Work out provider and model. Times, place and workspace are the caller's to set.

    A PATCH or DELETE of a Gemini cache needs its `method` and `url`, and only the PATCH's body.
    """
    response, route = response or Response(), url and find_route(url)
    if url and changed_cache(method, url):
        provider = Provider.GEMINI
    provider = provider or (route.provider if route else _body_provider(request, response))
    model, url = _model(provider, request, response, url), url and url.partition("?")[0]
    exchange = Exchange(provider, model)
    if url or response.server:
        exchange.platform, exchange.url = _platform(url or "", model, response), url
    if betas:
        exchange.betas = tuple(sorted({name.strip() for name in betas.split(",")} - {""}))
    exchange.method, exchange.request = method, request
    exchange.status = _FAILED if status is None and response.failed else status
    exchange.response_id, exchange.bill = response.id, response.bill
    exchange.stop_reason, exchange.failure = response.stop_reason, response.failure
    return exchange


def named_provider(name: str) -> Provider | None:
    return _PROVIDER_NAMES.get(name)


def provider_of(model: str) -> Provider:
    """Whose rules a model follows, by its name alone. Most other makers' caches are as OpenAI's."""
    name = model.lower()
    if _BEDROCK_MODEL.search(name):
        return Provider.BEDROCK
    if "claude" in name:
        return Provider.ANTHROPIC
    return Provider.GEMINI if "gemini" in name else Provider.OPENAI


def _platform(url: str, model: str, response: Response) -> str:
    if cloud := _PLATFORMS.search(url):
        return cloud.lastgroup or ""
    counts_writes = response.bill is not None and response.bill.counts_writes
    return server_of(response.server, url, model, counts_writes=counts_writes)


def _body_provider(request: Fields | None, response: Response) -> Provider:
    if request is not None and text_at(request, "anthropic_version").startswith("bedrock"):
        return Provider.BEDROCK
    if response.provider:
        return response.provider
    if request is not None:
        return APIS[detect_dialect(request)].provider
    return Provider.OPENAI if response.model.startswith("gpt") else Provider.ANTHROPIC


def _model(provider: Provider, request: Fields | None, response: Response, url: str | None) -> str:
    asked = model_in(url) if url else ""
    if request and not asked:
        asked = text_at(request, "model") or text_at(request, "modelId")
    # Bedrock's id tells regional from global prices, unless it is a profile that names no model.
    if "." in asked and provider is Provider.BEDROCK:
        return asked
    return (response.model or asked).removeprefix("models/") or UNKNOWN_MODEL
