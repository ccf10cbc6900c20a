"""An agent loop: several growing conversations that take turns."""

from collections.abc import Callable

from benchmarks.serve.client import Server, Timing, serving
from benchmarks.serve.figures import Run, figure
from benchmarks.serve.peers import GenAi, Peer, llama_peers
from benchmarks.serve.prompts import Conversation, Document, Prompts

AGENTS = 4
TURNS = 30
SYSTEM_TOKENS = 1100
RESULT_WORDS = 40
REPLY_TOKENS = 6


def agents(run: Run) -> None:
    """A 30-turn loop with 4 agents interleaved"""
    prompts = run.prompts
    systems = [prompts.document(SYSTEM_TOKENS) for _ in range(AGENTS)]
    peers = [GenAi(prompts.model), *llama_peers(prompts.model, AGENTS)]
    with serving("--no-drafts") as server:  # As the peers have none here.
        ours = _ours(prompts, systems, server)
        theirs = {peer.name: _theirs(prompts, systems, peer) for peer in peers}
        samples: dict[str, list[list[Timing]]] = {name: [] for name in ("warmfront", *theirs)}
        for _ in range(TURNS):
            samples["warmfront"].append(ours())
            # The server stops where the model does, and the peers then write as many tokens.
            lengths = [timing.output_tokens for timing in samples["warmfront"][-1]]
            for name, take_turns in theirs.items():
                server.settle()
                samples[name].append(take_turns(lengths))

    for name, rounds in samples.items():
        later = (timing.first_s for timings in rounds[1:] for timing in timings)
        figure(f"first token from turn 2 on: {name}", later, "ms")
    for name, rounds in samples.items():
        timings = [timing for each in rounds for timing in each]
        label = f"whole loop, {sum(timing.output_tokens for timing in timings)} tokens out: {name}"
        figure(label, [sum(timing.last_s for timing in timings)], "s")


def _ours(prompts: Prompts, systems: list[Document], server: Server) -> Callable[[], list[Timing]]:
    talks = [Conversation(system) for system in systems]
    cached = [0] * len(talks)

    def turn(agent: int) -> Timing:
        reply = server.send(talks[agent].ask(prompts.words(RESULT_WORDS)), REPLY_TOKENS)
        if reply.read != cached[agent]:
            raise RuntimeError(f"read {reply.read} tokens, not {cached[agent]}")
        cached[agent] += reply.written
        talks[agent].hear(reply.text)
        return reply.timing

    return lambda: [turn(agent) for agent in range(len(talks))]


def _theirs(
    prompts: Prompts, systems: list[Document], peer: Peer
) -> Callable[[list[int]], list[Timing]]:
    """A peer's history holds its own tokens, so it can reuse all that it decoded."""
    histories = [list(system.ids) for system in systems]

    def turn(agent: int, length: int) -> Timing:
        histories[agent] += prompts.turn_ids(prompts.words(RESULT_WORDS))
        timing, tokens = peer.generate(histories[agent], length, agent)
        histories[agent] += tokens
        return timing

    return lambda lengths: [turn(agent, length) for agent, length in enumerate(lengths)]
