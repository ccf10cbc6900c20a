"""The server, the mirror, the simulator and `testing` bill random traffic as the reference does."""

import json
import random
import zlib
from dataclasses import replace
from hashlib import sha256
from itertools import accumulate

import pytest

from support.reference_cache import CLOSING_TOKENS, TARGETS, Reference, body_of, traffic
from tests.server.fakes import EchoReply, Rig
from warmfront.apis.answer import Started
from warmfront.apis.api import Provider
from warmfront.apis.exchange import make_exchange
from warmfront.apis.table import detect_dialect, parse_prompt
from warmfront.cache.catalog import Catalog
from warmfront.cache.effective import as_cached
from warmfront.chat.base import ReplyOptions
from warmfront.server.planning.days import CachedDays
from warmfront.server.planning.planner import Planner
from warmfront.server.planning.request import CheckedRequest
from warmfront.simulation.replays import SimulatedProvider
from warmfront.simulation.requests import Requests
from warmfront.testing import FakeProvider

START_S = 1_796_000_000


class EstimatedFormat:
    """A chat format whose blocks have just as many tokens as the others estimate."""

    min_tokens = 0
    images = ()
    prints_date = False

    def render(self, prompt, options, day=None):
        self.spans = [[zlib.crc32(b.digest) >> 1] * b.tokens for b in prompt.blocks]
        digests = (block.digest for block in prompt.blocks)
        self.digests = list(accumulate(digests, lambda a, b: sha256(a + b).digest()))
        return self

    def tokenize(self, first_span=0):
        return [*self.spans[first_span:], [0] * CLOSING_TOKENS]

    def reply(self, prompt, options, ids):
        return EchoReply()


class Server:
    """The real planner, scheduler and store."""

    def __init__(self, rules):
        self.rules, self.rig = rules, Rig(memory=20_000, working=1000)
        books = dict.fromkeys(Provider, rules)
        days = CachedDays(lambda: self.rig.now_s, self.rig.store.side_stores.days_bytes)
        self.planner = Planner(EstimatedFormat(), "m", 10**6, books, days)

    def send(self, now_s, workspace, prompt):
        ask = CheckedRequest(
            body={},
            prompt=as_cached(prompt, self.rules),
            options=ReplyOptions(),
            max_tokens=1,
            stream=False,
            automatic_key="" if self.rules.step_tokens else None,
        )
        self.rig.now_s, updates = now_s, []
        self.rig.scheduler.submit(self.planner.job(ask, workspace, updates.extend))
        self.rig.finish()
        return next(update.usage for update in updates if isinstance(update, Started))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("target", TARGETS, ids=lambda each: f"{each.dialect}-{each.model}")
def test_all_four_agree_with_the_reference(target, seed):
    reference, fake, catalog = Reference(target), FakeProvider(), Catalog()
    requests, simulated, server, hits = Requests(catalog), SimulatedProvider(), None, []

    for now_s, workspace, blocks in traffic(random.Random(seed), target, 40):
        body = body_of(target, blocks)
        prompt = parse_prompt(body, detect_dialect(body, target.path))
        exchange = replace(
            make_exchange(body, url=target.path), start_s=START_S + now_s, workspace=workspace
        )
        server = server or Server(catalog.rules(exchange.provider, exchange.model))
        fake.clock.now_s = now_s
        fake.answer("POST", target.path, {"x-api-key": workspace}, json.dumps(body).encode())
        diagnosis, request = requests.diagnose(exchange)

        found = {
            "server": server.send(now_s, workspace, prompt),
            "mirror": diagnosis.predicted.usage,
            "simulator": simulated.charge(request, request.prompt, request.start_s),
            "testing": fake.calls[-1].usage,
        }

        expected = reference.send(now_s, workspace, blocks, [b.tokens for b in prompt.blocks])
        assert {name: usage[:4] for name, usage in found.items()} == dict.fromkeys(found, expected)
        hits.append(expected[1] > 0)
    assert any(hits)
    assert not all(hits[1:])
