"""The policy and the offline provider, against logs that hold requests and responses.

    python -m benchmarks.policy FOLDER

Each log has a cache of its own. Every request is sent to the offline provider as it was logged,
to compare hits and misses with the real ones; and through the policy, with and without
`--stabilize`, to check that only markers change and to list what is still lost.
"""

import argparse
import json
import sys
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

from warmfront.cache.rules import RuleBook
from warmfront.diagnosis.analyser import Analyser
from warmfront.logs.reader import read_exchanges
from warmfront.policy.bursts import SETTLE_S
from warmfront.policy.marking import add_markers
from warmfront.policy.planner import Policy
from warmfront.policy.stabilize import Stabilizer
from warmfront.prompt.dialects import detect_dialect, parse_prompt
from warmfront.prompt.model import Dialect, Feature, PromptError
from warmfront.testing import Clock, FakeProvider

RULES = RuleBook()
PATHS = {
    Dialect.MESSAGES: "/v1/messages",
    Dialect.CONVERSE: "/model/{model}/converse",
    Dialect.OPENAI_CHAT: "/v1/chat/completions",
    Dialect.OPENAI_RESPONSES: "/v1/responses",
}
MARKERS = ("cache_control", "cachePoint", "prompt_cache_breakpoint")
OUTCOMES = (
    "both hit",
    "both missed",
    "warm",
    "unseen",
    "too short",
    "real hit",
    "real miss",
    "refused",
)
"""Past the first two, the offline provider differs. `warm`: a log's first request read an older
entry. `unseen`: server tools or held history. `too short`: the estimate is under the minimum."""


def only_markers_added(before, after):
    """Judged on the JSON alone, key order included, with no help from the parsers."""
    if isinstance(before, str) and isinstance(after, list):
        part = after[0] if len(after) == 1 else {}
        return len(part) == 3 and part.get("text") == before and list(part)[2] in MARKERS
    if isinstance(before, dict) and isinstance(after, dict):
        kept = [key for key in after if key in before or key not in MARKERS]
        return kept == list(before) and all(
            (key in MARKERS and value is None) or only_markers_added(value, after[key])
            for key, value in before.items()
        )
    if isinstance(before, list) and isinstance(after, list):
        left = list(before)
        for item in after:
            if left and only_markers_added(left[0], item):
                del left[0]
            elif not (isinstance(item, dict) and list(item) == ["cachePoint"]):
                return False
        return not left
    return type(before) is type(after) and before == after


def requests(log):
    for cache in read_exchanges([log], on_problem=lambda problem: None):
        for exchange in cache:
            if exchange.request and (exchange.status or 200) < 400:
                dialect = detect_dialect(exchange.request, exchange.url)
                try:
                    prompt = parse_prompt(exchange.request, dialect)
                except PromptError:
                    continue
                yield exchange, replace(prompt, model=prompt.model or exchange.model)


def post(provider, exchange, dialect, body, start_s):
    provider.clock.now_s = start_s
    provider.answer_delay_s = (exchange.first_token_s or 0) and (
        exchange.first_token_s - exchange.start_s
    )
    path = PATHS[dialect]
    if exchange.provider == "bedrock" and dialect is Dialect.MESSAGES:
        path = "/model/{model}/invoke"
    body = body if "{model}" in path else {"model": exchange.model, **body}
    url = "http://127.0.0.1" + path.format(model=exchange.model)
    provider.answer("POST", url, {"x-api-key": exchange.workspace}, json.dumps(body).encode())
    return provider.calls[-1]


def compare_with_bills(log, outcomes):
    provider, is_later = FakeProvider(clock=Clock()), False
    for exchange, prompt in requests(log):
        if prompt.dialect not in PATHS or exchange.usage is None:
            continue
        call = post(provider, exchange, prompt.dialect, exchange.request, exchange.start_s or 0)
        real, ours = exchange.usage.read_tokens > 0, call.usage.read_tokens > 0
        if call.error:
            outcome = "refused"
        elif real == ours:
            outcome = "both hit" if real else "both missed"
        elif prompt.features & {Feature.HELD_HISTORY, Feature.SERVER_TOOL}:
            outcome = "unseen"
        elif real and not is_later:
            outcome = "warm"
        elif (
            real
            and call.usage.prompt_tokens
            < RULES.rules_for(exchange.provider, exchange.model).min_tokens
        ):
            outcome = "too short"
        else:
            outcome = "real hit" if real else "real miss"
        outcomes[exchange.provider][outcome] += 1
        is_later = True


def answer_by(policy, answers_s, now_s):
    for decision, answer_s in list(answers_s.items()):
        if answer_s <= now_s:
            policy.answering(decision, answers_s.pop(decision))


def through_policy(log, counts, *, stabilize):
    """Returns the causes of the misses after the second request."""
    provider, policy, stabilizer = FakeProvider(clock=Clock()), Policy(), Stabilizer()
    analyser, causes, answers_s = Analyser(), [], {}
    for number, (exchange, prompt) in enumerate(requests(log)):
        body, now_s = exchange.request, exchange.start_s or 0
        if stabilize:
            body = stabilizer.restore(body, prompt.dialect, exchange.workspace)
            prompt = replace(parse_prompt(body, prompt.dialect), model=prompt.model)
        rules = RULES.rules_for(exchange.provider, exchange.model)
        answer_by(policy, answers_s, now_s)
        arrival = policy.arrive(
            prompt, workspace=exchange.workspace, rules=rules, rates=None, now_s=now_s
        )
        decision = policy.decide(arrival, now_s)
        if decision.leader:
            now_s = answers_s[decision.leader] + SETTLE_S
            # It stays the leader for those that come before its answer, and they wait as well.
            policy.answering(decision.leader, now_s - SETTLE_S)
            leader, decision = decision.leader, policy.decide(arrival, now_s)
            policy.send(leader, leader.sent_s)
        policy.send(decision, now_s)
        sent = add_markers(body, prompt, decision.added)
        counts["requests"] += 1
        counts["given markers"] += bool(decision.added)
        counts["changed otherwise"] += not only_markers_added(body, sent)
        if prompt.dialect not in PATHS:
            continue
        call = post(provider, exchange, prompt.dialect, sent, now_s)
        counts["made invalid"] += bool(call.error and decision.added)
        answers_s[decision] = now_s + provider.answer_delay_s
        miss = call.exchange and analyser.observe(call.exchange).miss
        if miss and number >= 2:
            causes.append(miss.cause.value)
    return causes


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help="searched for *.jsonl")
    parser.add_argument("--losses", action="store_true", help="list what each log still loses")
    arguments = parser.parse_args()
    outcomes, counts = defaultdict(Counter), Counter()
    for log in sorted(arguments.folder.rglob("*.jsonl")):
        compare_with_bills(log, outcomes)
        lost = through_policy(log, counts, stabilize=False)
        if arguments.losses:
            still = through_policy(log, Counter(), stabilize=True)
            print(f"{log.stem:<40} {dict(Counter(lost))}; stabilized: {dict(Counter(still))}")
    print(f"{'provider':<10}", *(f"{name:>11}" for name in OUTCOMES))
    for provider, each in sorted(outcomes.items()):
        print(f"{provider:<10}", *(f"{each[name]:>11}" for name in OUTCOMES))
    print(", ".join(f"{count} {name}" for name, count in counts.items()))
    return int(not counts or counts["changed otherwise"] + counts["made invalid"] > 0)


if __name__ == "__main__":
    sys.exit(main())
