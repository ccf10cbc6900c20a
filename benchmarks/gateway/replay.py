"""The proxy, the simulator and the offline provider, against a folder of logs.

    python -m benchmarks.gateway.replay FOLDER [--verbose]

FOLDER may hold `recordings/` of real exchanges, `scenarios/` with known misses, and
`agent-traffic.jsonl.gz`. Each log has a cache of its own. The status is 1 if a target is missed.
"""

import argparse
import json
import logging
import sys
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import quote

import httpx2

from support.marker_judges import claude_would_take, only_markers_added
from warmfront.apis.api import Dialect
from warmfront.apis.table import detect_dialect, parse_prompt
from warmfront.cache.catalog import Catalog
from warmfront.cache.rules import RuleBook
from warmfront.diagnosis.analyser import Analyser
from warmfront.gateway.pipeline import Pipeline
from warmfront.gateway.proxy import proxy_app
from warmfront.gateway.upstream import upstream_url
from warmfront.logs.reader import read_exchanges
from warmfront.monitor import Monitor
from warmfront.prompt.model import Feature
from warmfront.simulation.compare import simulate
from warmfront.testing import FakeProvider
from warmfront.testing.loopback import serve
from warmfront.web.runner import serving

RULES = RuleBook()
PATHS = {
    Dialect.MESSAGES: "/v1/messages",
    Dialect.CONVERSE: "/model/{model}/converse",
    Dialect.OPENAI_CHAT: "/v1/chat/completions",
    Dialect.OPENAI_RESPONSES: "/v1/responses",
    Dialect.GEMINI: "/v1beta/models/{model}:generateContent",
}
OUTCOMES = ("both hit", "both missed", "warm", "unseen", "too short", "real hit", "real miss")
"""Past the first two, the offline provider differs. `warm`: the entry is older than the log.
`unseen`: server tools or held history. `too short`: the estimate is under the minimum."""
REPAIRED = ("cold_burst", "marker_after_the_question", "no_markers", "turn_longer_than_lookback")
STABILIZED = ("schema_keys_reordered", "tools_reordered")
OF_TTL_5M = {"no_cache": 4.839, "ttl_1h": 0.911, "hindsight": 0.788}
"""On the agent traffic, as a separate calculation gave them."""
BURST_ANSWER_S = 0.3


def requests(log):
    """Each exchange that was served, with the path and the body to send it again."""
    for cache in read_exchanges([log], on_problem=lambda problem: None):
        for exchange in cache:
            if exchange.request and (exchange.status or 200) < 400:
                dialect = detect_dialect(exchange.request, exchange.url)
                path, body = PATHS[dialect], exchange.request
                if exchange.provider == "bedrock" and "/invoke" in (exchange.url or ""):
                    path = "/model/{model}/invoke" if dialect is Dialect.MESSAGES else path
                if "{model}" not in path and "model" not in body:
                    body = {**body, "model": exchange.model}
                yield exchange, path.format(model=quote(exchange.model, safe="")), body


def compare_with_bills(log):
    """For each exchange, how the offline provider's hit or miss compares with the real one."""
    provider, is_later = FakeProvider(), False
    for exchange, path, body in requests(log):
        if exchange.usage is None or exchange.provider == "gemini":
            continue
        provider.clock.now_s = start_s = exchange.start_s or 0
        provider.answer_delay_s = (exchange.first_token_s or start_s) - start_s
        provider.answer("POST", path, {"x-api-key": exchange.workspace}, json.dumps(body).encode())
        call, features = provider.calls[-1], parse_prompt(body, detect_dialect(body, path)).features
        real, ours = exchange.usage.read_tokens > 0, call.usage.read_tokens > 0
        if real == ours and not call.error:
            outcome = "both hit" if real else "both missed"
        elif features & {Feature.HELD_HISTORY, Feature.SERVER_TOOL}:
            outcome = "unseen"
        elif call.error:
            raise SystemExit(f"{log}:{exchange.line} was refused: {call.error}")
        elif real and not is_later:
            outcome = "warm"
        elif real and call.usage.prompt_tokens < rules_of(exchange).min_tokens:
            outcome = "too short"
        else:
            outcome = "real hit" if real else "real miss"
        is_later = True
        yield exchange, outcome


def rules_of(exchange):
    return RULES.rules_for(exchange.provider, exchange.model)


class Rig:
    """The real proxy before the offline provider, on loopback. Both live in a log's own time."""

    client: httpx2.Client

    def __init__(self):
        self.provider, self._offset_s = FakeProvider(), 0.0

    def clock(self):
        return time.monotonic() + self._offset_s

    def answer(self, *request):
        answer = self.provider.answer(*request)
        time.sleep(self.provider.answer_delay_s)
        return answer

    def replay(self, log):
        """Send a log through. Requests that overlapped are sent together."""
        self.provider = FakeProvider(clock=self.clock)
        for burst in bursts(requests(log)):
            self._offset_s = (burst[0][0].start_s or self.clock()) - time.monotonic()
            self.provider.answer_delay_s = BURST_ANSWER_S * (len(burst) > 1)
            with ThreadPoolExecutor(len(burst)) as pool:
                yield from pool.map(lambda each: self._send(log, *each), burst)

    def _send(self, log, exchange, path, body):
        """Returns what the client sent, and the provider's calls for it."""
        headers = {"x-api-key": f"{log.stem}{exchange.workspace}", "x-line": str(exchange.line)}
        self.client.post(path, content=json.dumps(body).encode(), headers=headers)
        calls = [c for c in self.provider.calls if c.headers["x-line"] == str(exchange.line)]
        return exchange, body, calls


def bursts(sent):
    burst = []
    for each in sent:
        if burst and (each[0].start_s or 0) >= (burst[0][0].first_token_s or 0):
            yield burst
            burst = []
        burst.append(each)
    yield from [burst] if burst else []


@contextmanager
def running(**options):
    rig = Rig()
    with TemporaryDirectory() as state_dir, serve(rig.answer) as upstream:
        pipeline = Pipeline(Monitor(state_dir, "proxy"), clock=rig.clock, **options)
        with (
            serving(proxy_app(upstream_url(upstream), pipeline)) as url,
            httpx2.Client(base_url=url, timeout=60, trust_env=False) as rig.client,
        ):
            yield rig


def recordings(folder, *, verbose):
    outcomes, counts = defaultdict(Counter), Counter()
    with running() as rig:
        for log in sorted(folder.rglob("*.jsonl")):
            for exchange, outcome in compare_with_bills(log):
                outcomes[exchange.provider][outcome] += 1
                if verbose and outcome.startswith("real"):
                    print(f"{outcome}: {log.relative_to(folder)}:{exchange.line}")
            for exchange, body, (call, *resent) in rig.replay(log):
                sent = json.loads(call.raw)
                limited = sent != body and not rules_of(exchange).automatic
                counts["requests"] += 1
                counts["given markers"] += sent != body
                counts["changed otherwise"] += not only_markers_added(body, sent)
                counts["made invalid"] += bool(resent or (limited and not claude_would_take(sent)))
    print("Through the proxy:", ", ".join(f"{count} {name}" for name, count in counts.items()))
    print(f"{'Offline':<10}", *(f"{name:>11}" for name in OUTCOMES))
    for provider, each in sorted(outcomes.items()):
        print(f"{provider:<10}", *(f"{each[name]:>11}" for name in OUTCOMES))
    return counts["requests"] > 0 == counts["changed otherwise"] + counts["made invalid"]


def scenarios(folder, *, verbose):
    """What each log still loses after its second request."""
    met = True
    for stabilize, wanted in ((False, REPAIRED), (True, STABILIZED)):
        with running(stabilize=stabilize) as rig:
            for log in sorted(folder.glob("*.jsonl")):
                required = log.stem in wanted or log.stem.startswith("healthy")
                if required or verbose:
                    count, analyser = len(list(rig.replay(log))), Analyser()
                    misses = [analyser.observe(call.exchange).miss for call in rig.provider.calls]
                    lost = Counter(miss.cause.value for miss in misses[2:] if miss)
                    met &= count > 2 and not (required and lost)
                    name = log.stem + " --stabilize" * stabilize
                    print(f"{name:<48} {count:>2} requests, lost: {dict(lost) or 'nothing'}")
    return met


def agent_traffic(log, *, verbose):
    result = simulate(read_exchanges([log], on_problem=print), Catalog())
    ratios = {name: usd / result.costs_usd["ttl_5m"] for name, usd in result.costs_usd.items()}
    print("Of ttl_5m:", ", ".join(f"{name} {ratio:.3f}" for name, ratio in ratios.items()))
    if verbose:
        print(result.pings)
    agree = all(abs(ratios[name] / ratio - 1) <= 0.02 for name, ratio in OF_TTL_5M.items())
    return agree and ratios["warmfront"] <= 0.895


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--verbose", action="store_true", help="list every difference and loss")
    arguments = parser.parse_args()
    logging.getLogger("warmfront.alerts").disabled = True
    parts = {"recordings": recordings, "scenarios": scenarios}
    met = {}
    for name, check in {**parts, "agent-traffic.jsonl.gz": agent_traffic}.items():
        if (path := arguments.folder / name).exists():
            met[name] = check(path, verbose=arguments.verbose)
            print(f"{name}: {'met' if met[name] else 'MISSED'}\n")
    if not met:
        parser.error("the folder holds none of the three")
    return int(not all(met.values()))


if __name__ == "__main__":
    sys.exit(main())
