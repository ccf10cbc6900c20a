"""Real work: hits and repeats, prompts in many blocks, copying, smaller weights and floods."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.serve.client import serving
from benchmarks.serve.figures import Run, figure, in_turn, target
from benchmarks.serve.peers import BarePass
from benchmarks.serve.prompts import MARKER
from support.server_harness import server as in_process
from warmfront.demo.tour import document as handbook
from warmfront.engine.base import Hardware

BLOCKS = 60
REPLY_TOKENS = 200
FLOOD_REQUESTS = 96
FILE = Path(__file__).parents[2] / "src/warmfront/server/store/quota.py"
TOPICS = ("the sea", "a railway journey", "winter", "a city at night", "baking bread", "a garden")


def _serving(run, *flags):
    return serving(*flags, *(["--precision", run.precision] if run.precision else []))


def passes(run: Run) -> None:
    """A hit against its bare pass, many blocks against one, and reuse without a live marker"""
    prompts, document = run.prompts, run.prompts.document(run.tokens)
    bare = BarePass(prompts.model, document.ids, run.precision)

    def cold(blocks):
        words = (run.tokens - 10) // BLOCKS * BLOCKS // blocks
        content = [{"type": "text", "text": prompts.words(words)} for _ in range(blocks)]
        return server.send({"messages": [{"role": "user", "content": content}]}, 1).timing.first_s

    def unmarked():
        body = prompts.question(document).body | {"system": document.text}
        return server.send(body, 2, key="unmarked").timing.first_s

    with _serving(run) as server:
        server.ask(prompts.question(document), 2, hit=False)
        unmarked()
        contenders = {
            "bare": lambda: bare.seconds(prompts.question(document).ids),
            "hit": lambda: server.ask(prompts.question(document), 2, hit=True).first_s,
            "unmarked": unmarked,
        }
        samples = in_turn(contenders, run.hit_rounds, server.settle)
        colds = {"one block": partial(cold, 1), "60 blocks": partial(cold, BLOCKS)}
        samples |= in_turn(colds, run.cold_rounds, server.settle)
    samples |= _around_expiry(run, document)

    took = {name: figure(name, values, "ms") for name, values in samples.items()}
    target("a hit / the tail's bare pass", took["hit"] / took["bare"], at_most=1.15)
    target("cold in 60 blocks / in one", took["60 blocks"] / took["one block"], at_most=1.15)
    target("an unmarked repeat / a hit", took["unmarked"] / took["hit"], at_most=1.3)
    target("after expiry / before", took["after expiry"] / took["before expiry"], at_most=1.3)


def _around_expiry(run, document):
    """This server runs in our process, where its clock can be put forward."""

    def ask(skipped_s):
        served.clock.advance(skipped_s)
        body = run.prompts.question(document).body | {"model": "any", "max_tokens": 1}
        start_s = time.perf_counter()
        usage = client.post("/v1/messages", json=body).raise_for_status().json()["usage"]
        elapsed_s = time.perf_counter() - start_s
        if bool(usage["cache_read_input_tokens"]) == bool(skipped_s):
            raise RuntimeError(f"after {skipped_s} s, usage is {usage}")
        return elapsed_s

    with (
        TemporaryDirectory() as folder,
        in_process(folder, hardware=Hardware(precision=run.precision)) as served,
        served.http() as client,
    ):
        ask(1)
        contenders = {"before expiry": partial(ask, 0), "after expiry": partial(ask, 3601)}
        return in_turn(contenders, run.hit_rounds, partial(time.sleep, 0.3))


def drafts(run: Run) -> None:
    """Rewriting a file that is in the prompt, and prose, with drafts and without"""
    source = FILE.read_text(encoding="utf-8")
    room = run.tokens - len(run.prompts.encode(source)) - REPLY_TOKENS * (run.tokens > 7800)
    filler = (handbook() * 3)[: room * len(handbook()) // len(run.prompts.encode(handbook()))]
    system = [{"type": "text", "text": f"{filler}\n\nquota.py:\n```\n{source}```", **MARKER}]

    def ask(server, turns, texts, job):
        question, opening = job(next(turns))
        messages = [{"role": "user", "content": question}]
        messages.append({"role": "assistant", "content": opening})
        reply = server.send({"system": system, "messages": messages}, REPLY_TOKENS)
        texts.append(reply.text)
        return reply.timing.tokens_per_s

    def rewriting(turn):
        opening = source[: source.index("\n", 150 + 200 * (turn % 4))].rstrip()
        return "Write out quota.py again.", f"```\n{opening}"

    def prose(turn):
        return f"Tell a long story about {TOPICS[turn % len(TOPICS)]}.", "Once upon a time,"

    # Strict, so that no reply is drafted from that of an earlier round.
    with (
        _serving(run, "--strict-cache") as on,
        _serving(run, "--strict-cache", "--no-drafts") as off,
    ):
        servers, texts = {"on": on, "off": off}, {"on": [], "off": []}
        for server in servers.values():
            server.send({"system": system, "messages": [{"role": "user", "content": "Hi."}]}, 8)
        contenders = {
            f"{job.__name__}, drafts {name}": partial(ask, server, count(), texts[name], job)
            for job in (rewriting, prose)
            for name, server in servers.items()
        }
        samples = in_turn(contenders, run.cold_rounds, lambda: (on.settle(), off.settle()))

    rate = {name: figure(name, values, "tokens/s") for name, values in samples.items()}
    # On OpenVINO in bf16, --no-drafts gives repeated text a draft's slower arithmetic.
    plain = max(rate["prose, drafts off"], rate["rewriting, drafts off"])
    target(
        "rewriting / plain decoding",
        rate["rewriting, drafts on"] / plain,
        at_least=3 if run.tokens < 5000 else 2,
    )
    target("prose, on / off", rate["prose, drafts on"] / rate["prose, drafts off"], at_least=0.97)
    equal = sum(text in texts["off"] for text in texts["on"]) / len(texts["on"])
    target("share of equal texts", equal, at_least=1)


def weights(run: Run) -> None:
    """Decoding with 16, 8 and 4 bits"""
    prompts, document = run.prompts, run.prompts.document(run.tokens)

    def ask(server, hit=True):
        return server.ask(prompts.question(document), 24, hit=hit)

    with ExitStack() as stack:
        servers = {
            f"{bits} bits": stack.enter_context(
                _serving(run, "--weights", bits, "--no-drafts", "--strict-cache")
            )
            for bits in (16, 8, 4)
        }
        for name, server in servers.items():
            figure(f"cold: {name}", [ask(server, hit=False).first_s], "ms")
        contenders = {name: partial(ask, server) for name, server in servers.items()}
        samples = in_turn(
            contenders, run.hit_rounds, lambda: [x.settle() for x in servers.values()]
        )

    rate = {}
    for name, timings in samples.items():
        figure(f"hit: {name}", (each.first_s for each in timings), "ms")
        rate[name] = figure(f"decoding: {name}", (x.tokens_per_s for x in timings), "tokens/s")
    target("8 bits / 16", rate["8 bits"] / rate["16 bits"], at_least=1.3)
    target("4 bits / 8", rate["4 bits"] / rate["8 bits"], at_least=1)


def flood(run: Run) -> None:
    """A hit while another key floods the queue with long and short prompts"""
    prompts, document, over = run.prompts, run.prompts.document(run.tokens), threading.Event()

    def hit():
        time.sleep(0.2)
        return server.ask(prompts.question(document), 8, hit=True).last_s

    def send_until_over(tokens):
        with suppress(Exception):  # The server is killed under it.
            while not over.is_set():
                body = {"messages": [{"role": "user", "content": prompts.words(tokens)}]}
                server.send(body, 200, key="flood")

    with ThreadPoolExecutor(FLOOD_REQUESTS) as pool, _serving(run) as server:
        try:
            cold_s = server.ask(prompts.question(document), 8, hit=False).first_s
            usual = [hit() for _ in range(run.hit_rounds)]
            sizes = [(50, 2000)[number % 2] for number in range(FLOOD_REQUESTS)]
            senders = [pool.submit(send_until_over, tokens) for tokens in sizes]
            flooded = [hit() for _ in range(run.hit_rounds)]
            if any(sender.done() for sender in senders):
                raise RuntimeError("the flood broke off")
        finally:
            over.set()

    usual_s = figure("a hit with 8 tokens, alone", usual, "ms")
    figure("in the flood", flooded, "ms")
    chunk_s = figure("a prefill chunk of 512 tokens", [cold_s * 512 / run.tokens], "ms")
    target("the slowest / (3 hits + a chunk)", max(flooded) / (3 * usual_s + chunk_s), at_most=1)
