"""How often the predicted read equals the billed one, by provider.

    python -m benchmarks.logs.agreement FOLDER

Each log in the folder is taken to have a cache of its own.
"""

import argparse
import sys
from collections import Counter, defaultdict

from warmfront.diagnosis.analyser import Analyser
from warmfront.diagnosis.results import Diagnosis
from warmfront.errors import InputError
from warmfront.logs.reader import read_exchanges
from warmfront.report.summary import Agreement

COLUMNS = ("exchanges", "exact", "close", "warm", "short", "agreed", "of the rest")


def main() -> int:
    parser = argparse.ArgumentParser(description="Compare predicted reads with billed ones.")
    parser.add_argument("folder", help="logs with both requests and responses")
    folder = parser.parse_args().folder
    try:
        agreements, hits = measure(folder)
    except InputError as error:
        print(error, file=sys.stderr)
        return 2
    print(f"{'provider':<10}", *(f"{name:>11}" for name in COLUMNS), "  predicted hits")
    for provider, each in sorted(agreements.items()):
        if each.compared:
            counts = (each.compared, each.exact, each.close, each.warm, each.short)
            # Nothing in a log can predict a read of what was cached before it began.
            knowable = each.compared - hits[provider, "unforeseeable"]
            shares = (each.agreed / each.compared, each.agreed / max(1, knowable))
            print(
                f"{provider:<10}",
                *(f"{count:>11}" for count in counts),
                *(f"{share:>11.1%}" for share in shares),
                f"  {hits[provider, 'exact']} of {hits[provider, 'predicted']} exact",
            )
    print("\nclose: an estimate within 10%. warm: billed more. short: billed less.")
    print("of the rest: leaving out warm starts, where the log holds no earlier write.")
    return 0


def measure(folder: str) -> tuple[dict[str, Agreement], Counter[tuple[str, str]]]:
    agreements: dict[str, Agreement] = defaultdict(Agreement)
    hits: Counter[tuple[str, str]] = Counter()
    caches = read_exchanges([folder], separate=True, on_problem=lambda p: print(p, file=sys.stderr))
    for cache in caches:
        analyser = Analyser()
        for item in cache:
            diagnosis = item if isinstance(item, Diagnosis) else analyser.observe(item)
            agreements[diagnosis.provider].add(diagnosis)
            if diagnosis.markers is not None and diagnosis.billed and diagnosis.predicted:
                billed, predicted = diagnosis.billed.read_tokens, diagnosis.predicted.read_tokens
                hits[diagnosis.provider, "unforeseeable"] += billed > predicted == 0
                hits[diagnosis.provider, "predicted"] += predicted > 0
                hits[diagnosis.provider, "exact"] += billed == predicted > 0
    return agreements, hits


if __name__ == "__main__":
    sys.exit(main())
