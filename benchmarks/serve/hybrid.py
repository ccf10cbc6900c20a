"""Prompt tokens that a hybrid model computes on six kinds of traffic, against the least possible.

    python -m benchmarks.serve.hybrid [--engine llama-cpp]

The model is a tiny Qwen3.5 with random weights, behind the real server, so the counts do not depend
on the machine. The least possible is the number of distinct prefixes among the prompts: every token
computed once. Tokens that are prefilled in idle time, for a next turn, are counted apart.
"""

import argparse
import os
import tempfile

from support.hybrid_traffic import ROUTES, TRAFFIC, measure, one_message


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--engine", choices=("openvino", "llama-cpp"), default="openvino")
    engine = parser.parse_args().engine
    print("| Traffic | Route | Least possible | Computed | Ratio | In idle time |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as os.environ["WARMFRONT_CACHE_DIR"]:
        for traffic in TRAFFIC:
            # Only a message with both texts in it can be sent in two ways.
            for route in ROUTES if traffic is one_message else ROUTES[:2]:
                least, computed, idle = measure(traffic, route, engine)
                cells = f"{least:,} | {computed:,} | {computed / least:.3f} | {idle:,}"
                print(f"| {traffic.__doc__} | {route} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
