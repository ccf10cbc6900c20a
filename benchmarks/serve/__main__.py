"""`warmfront serve` over HTTP, beside OpenVINO GenAI and llama-cpp-python on the same weights.

python -m benchmarks.serve [SECTION...] [--tokens N...]

Needs the `bench` extra, and a machine with nothing else to do. Targets are marked with a star.
"""

import argparse

from benchmarks.serve.agents import agents
from benchmarks.serve.disk import disk, writes
from benchmarks.serve.figures import Run
from benchmarks.serve.prompts import MODEL, TAIL_TOKENS, Prompts
from benchmarks.serve.sharing import burst, conversation, isolation
from benchmarks.serve.speed import llama, speed
from benchmarks.serve.work import drafts, flood, passes, weights
from warmfront.cli.options import positive_int

# Each section with its prefix sizes. None stands for a section that has sizes of its own.
SECTIONS = {
    speed: [2900, 8000],
    passes: [2900, 8000],
    drafts: [2900, 8000],
    weights: [2900, 8000],
    flood: [2900],
    burst: [2900, 8000],
    conversation: [2900, 8000],
    disk: [2900],
    writes: [2900],
    agents: None,
    isolation: None,
    llama: [2900],
}


def main() -> None:
    by_name = {section.__name__: section for section in SECTIONS}
    listing = "\n".join(f"  {name:<14}{section.__doc__}" for name, section in by_name.items())
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.serve",
        epilog=f"sections:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("sections", nargs="*", metavar="SECTION", help="default: all")
    parser.add_argument(
        "--tokens", type=positive_int, nargs="+", metavar="N", help="prefix sizes, 1024 to 8100"
    )
    parser.add_argument("--cold-rounds", type=positive_int, default=5, metavar="N")
    parser.add_argument("--hit-rounds", type=positive_int, default=20, metavar="N")
    parser.add_argument("--quick", action="store_true", help="2,900 tokens, and fewer rounds")
    parser.add_argument(
        "--precision", choices=["bf16", "f32"], help="for passes, drafts, weights and flood"
    )
    arguments = parser.parse_args()
    if arguments.quick:
        arguments.tokens = arguments.tokens or [2900]
        arguments.cold_rounds, arguments.hit_rounds = 3, 10
    if unknown := set(arguments.sections) - by_name.keys():
        parser.error(f"no section is named {min(unknown)}; choose from {', '.join(by_name)}")
    if not all(1024 <= tokens <= 8100 for tokens in arguments.tokens or ()):
        parser.error("--tokens must lie between 1024 and 8100")

    prompts = Prompts()
    print(f"{MODEL}, tails of {TAIL_TOKENS} tokens. Medians, with their range and count.")
    for section in [by_name[name] for name in arguments.sections] or SECTIONS:
        sizes = SECTIONS[section] and (arguments.tokens or SECTIONS[section])
        for tokens in sizes or [0]:
            print(f"\n{section.__doc__}" + (f" ({tokens:,} tokens)" if tokens else ""), flush=True)
            rounds = arguments.cold_rounds, arguments.hit_rounds
            section(Run(prompts, tokens, *rounds, arguments.precision))


if __name__ == "__main__":
    main()
