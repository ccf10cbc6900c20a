"""Hits, cold prompts and decoding, beside the peers."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from benchmarks.serve.client import Server, Timing, serving
from benchmarks.serve.figures import Run, figure, in_turn, target
from benchmarks.serve.peers import BarePass, GenAi, Peer, llama_peers
from benchmarks.serve.prompts import TAIL_TOKENS, Document

OURS = "warmfront"
REPLY_TOKENS = 24
IDLE_PREFIXES = 15
IDLE_PREFIX_TOKENS = 1100
# These peers have no drafts, and a reply to random words repeats itself.
_PLAIN = "--no-drafts"


def speed(run: Run) -> None:
    """Cold prefill, first token on a hit, and decoding"""
    prompts, document = run.prompts, run.prompts.document(run.tokens)
    genai, llamas = GenAi(prompts.model), llama_peers(prompts.model)
    with serving(_PLAIN) as server:
        _warm_up(run, server, [genai, *llamas])
        cold = in_turn(
            _asking(run, server, [genai, *llamas], document, hit=False), 1, server.settle
        )
        bare = BarePass(prompts.model, document.ids)
        contenders = _asking(run, server, [genai, *llamas], document, hit=True)
        contenders["bare"] = lambda: bare.seconds(prompts.question(document).ids)
        hits = in_turn(contenders, run.hit_rounds, server.settle)
        # A peer that took twice as long is not the faster one, and is spared further rounds.
        limit_s = 2 * min(timings[0].first_s for timings in cold.values())
        close = [peer for peer in (genai, *llamas) if cold[peer.name][0].first_s < limit_s]
        contenders = _asking(run, server, close, None, hit=False)
        for name, timings in in_turn(contenders, run.cold_rounds - 1, server.settle).items():
            cold[name] += timings

    cold_s = _first_tokens("cold", cold)
    bare_s = figure("hit: the tail's bare forward pass", hits.pop("bare"), "ms")
    hit_s, rates = _first_tokens("hit", hits), _rates(hits)
    ours_cold_s, ours_s, our_rate = cold_s.pop(OURS), hit_s.pop(OURS), rates.pop(OURS)
    target("our cold request / our hit", ours_cold_s / ours_s, at_least=35)
    target("hit / llama.cpp's", ours_s / min(hit_s[peer.name] for peer in llamas), at_most=0.6)
    target("hit / GenAI's", ours_s / hit_s[genai.name], at_most=1.1)
    target("hit / the bare forward pass", ours_s / bare_s, at_most=1.15)
    target("cold prefill / the faster peer's", ours_cold_s / min(cold_s.values()), at_most=1.1)
    target("decoding speed / the faster peer's", our_rate / max(rates.values()), at_least=0.9)


def llama(run: Run) -> None:
    """The llama.cpp engine beside the bare library, with 15 idle prefixes held"""
    prompts, document = run.prompts, run.prompts.document(run.tokens)
    peers = llama_peers(prompts.model)
    with serving("--engine", "llama-cpp", _PLAIN) as server:
        _warm_up(run, server, peers)
        idle = [prompts.document(IDLE_PREFIX_TOKENS) for _ in range(IDLE_PREFIXES)]
        for each in idle:
            server.ask(prompts.question(each), 1, hit=False)
        cold = in_turn(_asking(run, server, peers, document, hit=False), 1, server.settle)
        contenders = _asking(run, server, peers, document, hit=True)
        hits = in_turn(contenders, run.hit_rounds, server.settle)
        displaced = []
        for _ in range(run.cold_rounds):
            for each in idle:
                server.ask(prompts.question(each), 1, hit=True)
            server.settle()
            displaced.append(contenders[OURS]().first_s)

    _first_tokens("cold", cold)
    figure("hit: warmfront, once other prefixes have taken its slot", displaced, "ms")
    hit_s, rates = _first_tokens("hit", hits), _rates(hits)
    target("hit / the bare library's", hit_s.pop(OURS) / min(hit_s.values()), at_most=1.1)
    ratio = rates.pop(OURS) / max(rates.values())
    target("decoding speed / the bare library's", ratio, at_least=0.85)


def _asking(
    run: Run, server: Server, peers: Sequence[Peer], document: Document | None, *, hit: bool
) -> dict[str, Callable[[], Timing]]:
    """For each contender, a call that asks a new question about `document`, or about a new one."""
    prompts, max_tokens = run.prompts, REPLY_TOKENS if hit else 2

    def ask(peer: Peer | None) -> Timing:
        question = prompts.question(document or prompts.document(run.tokens))
        if peer is None:
            return server.ask(question, max_tokens, hit=hit)
        return peer.generate(question.ids, max_tokens, tail_tokens=TAIL_TOKENS)[0]

    return {OURS: partial(ask, None)} | {peer.name: partial(ask, peer) for peer in peers}


def _warm_up(run: Run, server: Server, peers: Sequence[Peer]) -> None:
    """Nobody's first request is timed."""
    question = run.prompts.question(run.prompts.document(600))
    server.send(question.body, 4)
    for peer in peers:
        peer.generate(question.ids, 4)


def _first_tokens(kind: str, samples: Mapping[str, list[Timing]]) -> dict[str, float]:
    return {
        name: figure(f"{kind}: {name}", (timing.first_s for timing in timings), "ms")
        for name, timings in samples.items()
    }


def _rates(samples: Mapping[str, list[Timing]]) -> dict[str, float]:
    return {
        name: figure(f"decoding: {name}", (timing.tokens_per_s for timing in timings), "tokens/s")
        for name, timings in samples.items()
    }
