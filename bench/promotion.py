"""A step that has earned its program by recurring, beside one that was given it at once."""

import argparse

from bench.__main__ import measure, ratio
from bench.accelerator.sizes import WORKLOADS


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.promotion", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    for workload in options.workloads:
        given, earned = measure(workload, ["ours:fused", "ours:promoted"], options.rounds)
        if failure := given.failure or earned.failure:
            raise SystemExit(f"{workload}: {failure}")
        steps = earned.figures["steps_to_promotion"]
        print(f"{workload:12} after {steps:5} steps, {ratio(earned, given):.2f} times", flush=True)


if __name__ == "__main__":
    main()
