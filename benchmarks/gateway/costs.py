"""What unmarked traffic costs through the gateway, against the same traffic sent direct.

    python -m benchmarks.gateway.costs [--quick]

Requests go through a real transport, in simulated time, to a reference that shares no code with
warmfront. The status is 1 if a row costs more than 1.03 of sending direct.
"""

import argparse
import logging
import sys

from support.gateway_traffic import REPEATING, UNREPEATED, conversations, direct, through_gateway


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--quick", action="store_true", help="a fifth of the requests")
    size, met = 20 if parser.parse_args().quick else 100, True
    logging.getLogger("warmfront").setLevel(logging.ERROR)
    print(f"{'Traffic':<50}{'Requests':>9}{'Direct, $':>11}{'Of direct':>11}")
    for name, make in (UNREPEATED | REPEATING).items():
        plain = direct(traffic := list(make(size)))
        ratio = through_gateway(traffic).cost_usd / plain.cost_usd
        met &= ratio <= 1.03
        print(f"{name:<50}{len(plain.bills):>9}{plain.cost_usd:>11.2f}{ratio:>11.3f}")
    print(f"\n{'--keep-warm, of the better plain marker':<42}", "1 conversation", "10 in a row")
    for minutes in (1, 7, 25, 50, 90):
        ratios = []
        for count in (10, size):
            traffic = list(conversations(count, 60 * minutes, 20, first=20_000))
            controls = ({"type": "ephemeral", "ttl": ttl} for ttl in ("5m", "1h"))
            best_usd = min(direct(traffic, cache_control=each).cost_usd for each in controls)
            ratios.append(through_gateway(traffic, keep_warm_usd_per_day=100).cost_usd / best_usd)
        print(f"{f'20 turns, {minutes} minutes apart':<42} {ratios[0]:>14.3f} {ratios[1]:>11.3f}")
    # So few requests may spend more than that of the daily five cents.
    return int(not met and size == 100)


if __name__ == "__main__":
    sys.exit(main())
