"""Requests to send, and the policy in front of the offline provider with nothing in between."""

import json
import random

from warmfront.apis.table import detect_dialect, find_route, parse_prompt
from warmfront.cache.prices import PriceBook
from warmfront.cache.rules import RuleBook
from warmfront.policy.pings import can_ping, ping_body
from warmfront.policy.planner import Policy
from warmfront.policy.staking import marked_body
from warmfront.testing import Clock, FakeProvider

MODEL = "claude-sonnet-4-6"
MARK = {"type": "ephemeral"}
HOUR = {"type": "ephemeral", "ttl": "1h"}
RULES, PRICES = RuleBook(), PriceBook()


def words(seed, tokens):
    return random.Random(seed).randbytes(2 * tokens).hex()


def text(seed, tokens=50, control=None):
    block = {"type": "text", "text": words(seed, tokens)}
    return {**block, "cache_control": control} if control else block


def request(*turns, model=MODEL, **fields):
    roles = ("user", "assistant")
    messages = [{"role": roles[at % 2], "content": turn} for at, turn in enumerate(turns)]
    return {"model": model, "max_tokens": 10, "messages": messages, **fields}


def conversation(name, turn, **fields):
    """Its request number `turn`, from 0."""
    later = [words(f"{name}-{at}", 50) for at in range(2 * turn)]
    return request(words(name, 2000), *later, **fields)


class Wire:
    def __init__(self, path="/v1/messages", provider=None, model=None, **options):
        self.url, self.model = f"http://127.0.0.1{path}", model
        self.provider = provider or FakeProvider(clock=Clock())
        self.clock = self.provider.clock
        self.policy = Policy(**options)
        self.cost_usd = self.no_cache_usd = 0.0

    def arrive(self, body, workspace="acme"):
        provider, model = find_route(self.url).provider, self.model or body["model"]
        dialect = detect_dialect(body, self.url)
        return self.policy.arrive(
            parse_prompt(body, dialect),
            workspace=workspace,
            rules=RULES.rules_for(provider, model),
            rates=PRICES.rates(provider, model),
            now_s=self.clock(),
            pingable=can_ping(body, dialect),
            body=body,
        )

    def begin(self, body, workspace="acme"):
        decision = self.policy.decide(self.arrive(body, workspace), self.clock())
        if decision.leader is None:
            self.policy.send(decision, self.clock())
        return decision

    def send(self, body, workspace="acme"):
        decision = self.begin(body, workspace)
        self.sent = marked_body(body, decision, decision.added)
        decision.drop_blocks()
        usage = self._post(self.sent, workspace, decision.arrival.rates)
        self.no_cache_usd += decision.arrival.rates.no_cache_input_usd(usage)
        self.answered = self.policy.answering(decision, self.clock())
        self.outcome = self.policy.bill(decision, usage)
        self.saved_usd = self.policy.finish(
            decision, "end_turn", payload=self.sent, payload_bytes=1000
        )
        return usage

    def wait(self, seconds):
        """Returns how many pings were sent meanwhile."""
        until_s, sent = self.clock() + seconds, 0
        while (due_s := self.policy.next_ping_s) is not None and due_s <= until_s:
            self.clock.now_s = max(due_s, self.clock())
            for ping in self.policy.due_pings(self.clock()):
                body = ping_body(ping.payload, detect_dialect(ping.payload, self.url))
                self.policy.pinged(ping, self._post(body, ping.workspace, ping.rates), self.clock())
                sent += 1
        self.clock.now_s = until_s
        return sent

    def _post(self, body, workspace, rates):
        self.provider.answer("POST", self.url, {"x-api-key": workspace}, json.dumps(body).encode())
        call = self.provider.calls[-1]
        assert call.error is None
        self.cost_usd += rates.input_usd(call.usage)
        return call.usage
