"""What `run` puts in a command's environment, so that its requests come through the gateway.

Unless it is offline, it never sets a base URL that was unset. Clients read those variables in ways
that we cannot know, and one that outranked a `.env` file would send a private key to a public host.
"""

import re
import urllib.request
from collections.abc import Iterable, Mapping
from contextlib import suppress
from urllib.parse import urlsplit

from yarl import URL

from warmfront.errors import InputError
from warmfront.gateway.aws import Signer
from warmfront.gateway.forward import USER
from warmfront.gateway.upstream import Target, target_of
from warmfront.gateway.wire import PROVIDER_URLS

_BASE_URLS = ("ANTHROPIC_BASE_URL", "OPENAI_BASE_URL", "GOOGLE_GEMINI_BASE_URL")
_BEDROCK_URLS = ("AWS_ENDPOINT_URL_BEDROCK_RUNTIME", "ANTHROPIC_BEDROCK_BASE_URL")
_DUMMY_KEY = "offline-dummy-key"
_USUAL_KEYS = ("ANTHROPIC_API_KEY", "OPENAI_API_KEY", "GEMINI_API_KEY", "OPENROUTER_API_KEY")
_OTHER_KEYS = re.compile(
    r"(ANTHROPIC|CLAUDE|OPENAI|CODEX|AZURE|GEMINI|GOOGLE|OPENROUTER)_(\w+_)?(API_KEY|AUTH_TOKEN)"
    r"|CLAUDE_CODE_OAUTH_TOKEN|AWS_BEARER_TOKEN_BEDROCK"
)
_PROXIES = ("http_proxy", "https_proxy", "all_proxy")
_MODEL_HOSTS = (
    *(urlsplit(url).netloc for name, url in PROVIDER_URLS.items() if name != "bedrock"),
    "aiplatform.googleapis.com",
)


def hosts_to_read(named: Iterable[str], signer: Signer | None) -> dict[str, Target]:
    """Bedrock's hosts are read only with a signer, since a signature covers the body."""
    targets = {
        host: Target(URL.build(scheme="https", host=host)) for host in (*_MODEL_HOSTS, *named)
    }
    for region in signer.regions() if signer else ():
        target = target_of(PROVIDER_URLS["bedrock"].format(region=region), signer)
        targets[target.url.raw_host or ""] = target
    return targets


def base_urls(
    environment: Mapping[str, str], signer: Signer | None, *, bedrock: bool
) -> dict[str, Target]:
    """By variable, the base URLs that are set. One that cannot be relayed is left as it is."""
    targets = {}
    for variable in (*_BASE_URLS, *(_BEDROCK_URLS if bedrock else ())):
        given = environment.get(variable, "")
        if variable == _BEDROCK_URLS[0]:
            given = given or environment.get("AWS_ENDPOINT_URL", "")
        with suppress(InputError):
            if "://" in given:
                targets[variable] = target_of(given, signer if variable in _BEDROCK_URLS else None)
    return targets


def offline_defaults(environment: Mapping[str, str]) -> dict[str, str]:
    """Dummy keys, and base URLs for the clients that ignore a forward proxy."""
    keys = (*_USUAL_KEYS, *filter(_OTHER_KEYS.fullmatch, environment))
    hosts = (PROVIDER_URLS["anthropic"], f"{PROVIDER_URLS['openai']}/v1", PROVIDER_URLS["gemini"])
    urls = dict(zip(_BASE_URLS, hosts, strict=True))
    urls |= dict.fromkeys(_BEDROCK_URLS, PROVIDER_URLS["bedrock"].format(region="us-east-1"))
    return urls | dict.fromkeys(keys, _DUMMY_KEY)


def without_proxies(environment: Mapping[str, str]) -> dict[str, str]:
    """So that no other proxy, and no exemption from ours, leads to a provider while offline."""
    names = (*_PROXIES, "no_proxy")
    return {name: value for name, value in environment.items() if name.lower() not in names}


def wrapped(
    targets: Mapping[str, Target], url: str, password: str
) -> tuple[dict[str, str], dict[str, Target]]:
    """The variables' new values, and the targets by the first step of their new paths.

    Each has a path of its own, so that a key goes only where that variable pointed. The old path
    follows, since some clients look at how a base URL ends.
    """
    variables, by_name = {}, {}
    for number, (variable, target) in enumerate(targets.items()):
        name = f"{password}-{number}"
        variables[variable] = f"{url}/{name}{urlsplit(str(target.url)).path}"
        by_name[name] = target._replace(url=target.url.origin())
    return variables, by_name


def can_chain() -> bool:
    """Whether a forward proxy that was already set is of a kind that ours can send through."""
    proxies = urllib.request.getproxies()
    return not (proxies.get("https") or proxies.get("all", "")).lower().startswith("socks")


def proxy_variables(url: str, password: str) -> dict[str, str]:
    address = url.replace("://", f"://{USER}:{password}@")
    return {"HTTPS_PROXY": address, "https_proxy": address, "NODE_USE_ENV_PROXY": "1"}


def exempting(url: str, environment: Mapping[str, str]) -> dict[str, str]:
    """Keeps wrapped base URLs away from a forward proxy, which would see their keys unencrypted."""
    skipped = environment.get("no_proxy") or environment.get("NO_PROXY")
    if skipped == "*" or not any(name.lower() in _PROXIES for name in environment):
        return {}
    hosts = ",".join(filter(None, (skipped, urlsplit(url).hostname)))
    return {"no_proxy": hosts, "NO_PROXY": hosts}
