"""Makes any client hit a provider's cache: a reverse proxy and SDK transports, on one pipeline."""

from warmfront.gateway.aws import BotocoreHook
from warmfront.gateway.transports import AsyncTransport, Transport

__all__ = ["AsyncTransport", "BotocoreHook", "Transport"]
