"""Posts alerts to a URL from a thread of its own, so that a slow receiver delays nothing else."""

import html
import logging
import threading
from urllib.parse import urlsplit

import httpx2

from warmfront.errors import InputError
from warmfront.ledger.rows import AlertRow
from warmfront.monitor.worker import Worker

_TIMEOUT_S = 5
_RETRY_DELAYS_S = (1, 5, 25)
_ALERT_BYTES = 1000
_MAX_WAITING = 100

_log = logging.getLogger(__name__)


class Webhook:
    """The URL is often a secret, so no message repeats it."""

    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url)
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
            self._url = httpx2.URL(url)
        except (ValueError, httpx2.InvalidURL):
            valid = False
        if not valid:
            raise InputError("the alert webhook must be an http:// or https:// URL.")
        self._closing = threading.Event()
        self._worker = Worker(
            self._post_all, name="warmfront-webhook", limit_bytes=_MAX_WAITING * _ALERT_BYTES
        )

    def send(self, alert: AlertRow) -> None:
        if not self._worker.put(alert, _ALERT_BYTES):
            _log.warning("Too many alerts are waiting for the webhook, so one was not sent.")

    def close(self) -> None:
        self._closing.set()
        self._worker.close(_TIMEOUT_S)

    def _post_all(self, alerts: list[AlertRow]) -> None:
        for alert in alerts:
            failure = self._post(alert)
            for delay_s in _RETRY_DELAYS_S:
                if failure is None or self._closing.wait(delay_s):
                    break
                failure = self._post(alert)
            if failure is not None:
                _log.warning("The webhook did not take alert %s: %s.", alert.id, failure)

    def _post(self, alert: AlertRow) -> str | None:
        # Slack shows `text`, and reads `<...>` in it as a link or a mention.
        text = html.escape(f"warmfront, {alert.model}: {alert.message}", quote=False)
        body = {"text": text, **alert._asdict()}
        del body["last_s"], body["resolved_s"]
        try:
            with httpx2.stream("POST", self._url, json=body, timeout=_TIMEOUT_S) as response:
                return None if response.is_success else f"status {response.status_code}"
        except httpx2.HTTPError as error:
            return type(error).__name__
