"""Draws the figures that `make bench ARGS="--save FILE"` kept, and prints them as a table."""

import argparse
import statistics
from pathlib import Path

from matplotlib.figure import Figure

from bench import saved

Columns = dict[str, tuple[str, ...]]

# Each takes the best of its contenders.
PEERS: Columns = {
    "PyTorch CPU": ("cpu:eager",),
    "Inductor": ("cpu:inductor",),
    "Google's best": ("google:strict", "google:fused", "google:compiled"),
    "torch-xla": ("xla:lazy",),
    "JAX twin": ("jax:jit",),
}
OTHERS: Columns = {
    "Google's Strict": ("google:strict",),
    "our Strict": ("ours:strict",),
    "our compiled": ("ours:compiled",),
    "floor": ("floor",),
}


def ratio(results: saved.Results, contenders: tuple[str, ...]) -> float | None:
    """Time over that of Fused, among those that ran and got the right losses."""
    found = [results.get(name, {}) for name in contenders]
    return min((each["ratio"] for each in found if each.get("is_right")), default=None)


def those_that_ran(columns: Columns, workloads: dict[str, saved.Results]) -> Columns:
    ran = {name for results in workloads.values() for name in results}
    return {label: names for label, names in columns.items() if ran.intersection(names)}


def print_table(workloads: dict[str, saved.Results]) -> None:
    columns = those_that_ran(PEERS | OTHERS, workloads)
    print(f"| workload | Fused, ms | {' | '.join(columns)} |\n|---|{'--:|' * (len(columns) + 1)}")
    rows = [[ratio(each, names) for names in columns.values()] for each in workloads.values()]
    for (name, results), row in zip(workloads.items(), rows, strict=True):
        cells = (f"{value:.2f}" if value else "none" for value in row)
        print(f"| {name} | {1e3 * results['ours:fused']['seconds']:.3g} | {' | '.join(cells)} |")
    known = ([value for value in column if value] for column in zip(*rows, strict=True))
    means = (f"{statistics.geometric_mean(values):.2f}" if values else "none" for values in known)
    print(f"| geometric mean | | {' | '.join(means)} |")


def draw(workloads: dict[str, saved.Results], path: Path) -> None:
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes = figure.subplots()
    for index, (label, names) in enumerate(those_that_ran(PEERS, workloads).items()):
        ratios = [ratio(results, names) or 1 for results in workloads.values()]
        places = [place + 0.16 * (index - 2) for place in range(len(ratios))]
        axes.bar(places, [value - 1 for value in ratios], 0.16, bottom=1, label=label)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_yscale("log", base=2)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.set_xticks(range(len(workloads)), list(workloads))
    axes.set_ylabel("time over Fused's (higher: we lead)")
    axes.set_title("One steady step on XLA's CPU plugin, not on a TPU", fontsize=10)
    axes.legend(fontsize=8, ncols=3)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.plot", description=__doc__)
    parser.add_argument("figures", type=Path)
    parser.add_argument("picture", type=Path)
    options = parser.parse_args()
    workloads = saved.load(options.figures)
    print_table(workloads)
    draw(workloads, options.picture)


if __name__ == "__main__":
    main()
