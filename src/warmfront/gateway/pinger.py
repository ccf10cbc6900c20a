"""Sends the pings that the policy asks for, as far as the budget goes."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import NamedTuple

from warmfront.apis.exchange import Exchange
from warmfront.apis.reader import ResponseReader
from warmfront.apis.table import detect_dialect
from warmfront.gateway.accounts import Accounts
from warmfront.gateway.budget import Budget, BudgetError, Charge, micro_usd, new_charge
from warmfront.gateway.reading import exchange_of, read_body
from warmfront.gateway.shared_policy import SharedPolicy
from warmfront.gateway.splice import RepeatedKeyError, splice
from warmfront.gateway.wire import Request, Sender, header, without
from warmfront.ledger.savings import Saving
from warmfront.monitor import Monitor
from warmfront.monitor.worker import log_fault
from warmfront.policy.pings import Ping, ping_body

logger = logging.getLogger(__name__)

_POLL_S = 1.0
_TIMEOUT_S = 30.0
_AT_ONCE = 32
_ONE_USE_HEADERS = {b"idempotency-key", b"x-client-request-id", b"x-request-id"}


class Payload(NamedTuple):
    """What a ping needs. It holds a key and a prompt, so it stays in memory."""

    request: Request
    sender: Sender
    workspace: str


class Pinger:
    def __init__(
        self,
        policy: SharedPolicy,
        budget: Budget,
        monitor: Monitor,
        accounts: Accounts,
        clock: Callable[[], float],
    ) -> None:
        self._accounts = accounts
        self._policy, self._budget, self._monitor, self._clock = policy, budget, monitor, clock
        self._starting = threading.Lock()
        self._thread: threading.Thread | None = None
        self._under_way: list[Future[None]] = []
        self._closed = threading.Event()
        self._pause: str | None = None

    def start(self) -> None:
        """Called with each request, since a forked worker inherits no thread."""
        with self._starting:
            if self._thread is None or not self._thread.is_alive():
                self._pool = ThreadPoolExecutor(_AT_ONCE, "warmfront-ping")
                self._thread = threading.Thread(target=self._run, name="warmfront-pings")
                self._thread.daemon = True
                self._thread.start()

    def close(self) -> None:
        """Send no more. A ping under way is not waited for: its reservation stands."""
        self._closed.set()

    def send_due(self) -> None:
        """Send every ping that is due, and wait for the answers."""
        wait(self._start_due())

    def _start_due(self) -> list[Future[None]]:
        """Returns all that are under way. A slow one must not make the next ones late."""
        with self._starting:
            due = self._policy.due_pings(self._clock())
            self._under_way = [each for each in self._under_way if not each.done()]
            self._under_way += [self._pool.submit(self._try, ping) for ping in due]
            return self._under_way

    def _run(self) -> None:
        while not self._closed.wait(_POLL_S):
            try:
                self._start_due()
            except Exception as error:
                log_fault("Keeping warm", error)
        self._pool.shutdown(wait=False)

    def _try(self, ping: Ping) -> None:
        try:
            self._send(ping)
        except BudgetError as error:
            self._note_pause(f"the budget is out of reach ({error})")
        except RepeatedKeyError:
            pass
        except Exception as error:
            log_fault("A ping", error)

    def _send(self, ping: Ping) -> None:
        payload, start_s = ping.payload, self._clock()
        # One that has waited its turn past the entry's end would pay for a write.
        if self._closed.is_set() or payload is None or start_s >= ping.used_s + ping.ttl_s:
            return
        request, charge = _as_ping(payload.request), new_charge(ping.reserve_usd, start_s)
        if not self._budget.reserve(charge):
            self._note_pause("the next one could pass the daily cap")
            return
        self._pause = None
        exchange = send_own(payload._replace(request=request), self._clock)
        usage = exchange.usage
        # An upstream that writes a reply to a ping does not know it for one.
        self._policy.pinged(ping, None if usage and usage.output_tokens else usage, start_s)
        self._monitor.observe(exchange, ping=True, size_bytes=request.size_bytes)
        self._pay(charge, ping, exchange)

    def _pay(self, charge: Charge, ping: Ping, exchange: Exchange) -> None:
        """With neither a bill nor a refusal, the worst case stands."""
        if usage := exchange.usage:
            usd = ping.rates.input_usd(usage) + ping.rates.output_usd(usage)
            self._accounts.record(Saving(charge.at_s, exchange.workspace, exchange.model, 0.0, usd))
            self._budget.amend(charge._replace(micro_usd=micro_usd(usd)))
        elif 400 <= (exchange.status or 0) < 500:
            self._budget.amend(charge._replace(micro_usd=0))

    def _note_pause(self, reason: str) -> None:
        if reason != self._pause:
            self._pause = reason
            logger.warning("Keep-warm is skipping pings: %s.", reason)


def send_own(payload: Payload, clock: Callable[[], float]) -> Exchange:
    """Send a call that no client asked for. If that fails, its status is 502."""
    request, start_s = payload.request, clock()
    request = request._replace(headers=without(request.headers, _ONE_USE_HEADERS))
    try:
        answer = payload.sender(request, _TIMEOUT_S)
    except Exception:
        exchange = exchange_of(request, read_body(request), None, 502)
    else:
        reader = ResponseReader(header(answer.headers, b"content-encoding"))
        reader.feed(answer.body)
        exchange = exchange_of(request, read_body(request), reader.finish(), answer.status)
        exchange.first_token_s = clock()
    exchange.start_s, exchange.workspace = start_s, payload.workspace
    return exchange


def _as_ping(request: Request) -> Request:
    body = read_body(request) or {}
    parts = splice(request.body, body, ping_body(body, detect_dialect(body, request.url)))
    return request.with_body(parts)
