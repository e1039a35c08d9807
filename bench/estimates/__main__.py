"""Runs each published workload through `torchtpu check`, and compares the estimate with what was
measured on real TPUs. It fails if one is said not to fit, or lies outside the range that reports
give."""

import argparse
import statistics
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench import saved
from bench.estimates import rows
from bench.estimates.rows import Comparison
from torch_tpu._reports import _accuracy
from torchtpu._trial import words

_TITLES = {
    "kernel": "kernels",
    "grouped": "grouped products",
    "collective": "collectives",
    "step": "training steps",
    "decoding": "decoding steps",
    "memory": "memory",
}


def describe(each: Comparison) -> str:
    row, show = each.row, words.size if each.group == "memory" else words.duration
    what = f"{row['kind']} {row.get('model') or row.get('op') or row.get('impl') or ''}"
    return (
        f"{row['id']:4}{'*' * row['set_aside']:2}{row['chip']:6}{row['chips']:4} {what:38}"
        f"{show(each.measurement):>11}{show(each.estimate):>11}{each.ratio:7.2f}"
        + "  said not to fit"
        * (not each.fits)
    )


def summarize(comparisons: Sequence[Comparison]) -> list[str]:
    table = [["", "", "rows", "median error", "worst", "lowest ratio", "highest"]]
    for group, title in _TITLES.items():
        for set_aside in (True, False):
            ratios = [
                x.ratio for x in comparisons if (x.group, x.row["set_aside"]) == (group, set_aside)
            ]
            if errors := [abs(ratio - 1) for ratio in ratios]:
                name = "set aside" if set_aside else "fitted"
                shares = map(words.share, (statistics.median(errors), max(errors)))
                ends = f"{min(ratios):.2f}", f"{max(ratios):.2f}"
                table.append([title, name, str(len(errors)), *shares, *ends])
    return words.aligned(table)


def plot(comparisons: Sequence[Comparison], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((10, 6.2), layout="constrained")
    for axes, (group, title) in zip(figure.subplots(2, 3).flat, _TITLES.items(), strict=True):
        scale, unit = (2**30, "GiB") if group == "memory" else (1, "s")
        own = [x for x in comparisons if x.group == group]
        for set_aside, label, colour, marker in (
            (False, "fitted", "#3474d4", "o"),
            (True, "set aside", "#d9730d", "^"),
        ):
            points = [x for x in own if x.row["set_aside"] == set_aside]
            measured, estimated = (
                [x.measurement / scale for x in points],
                [x.estimate / scale for x in points],
            )
            axes.scatter(measured, estimated, 16, colour, marker=marker, label=label, zorder=2)
        measured = [x.measurement / scale for x in own] or [1]
        ends = min(measured) / 2, max(measured) * 2
        axes.plot(ends, ends, color="#999999", linewidth=0.8, zorder=1)
        axes.set(
            title=title,
            xscale="log",
            yscale="log",
            xlabel=f"measured by others, {unit}",
            ylabel=f"estimated, {unit}",
        )
        axes.tick_params(which="minor", labelbottom=False, labelleft=False)
    figure.axes[0].legend(frameon=False)
    figure.savefig(path, dpi=110)


def is_as_promised(each: Comparison) -> bool:
    lowest, highest = _accuracy.RATIOS[each.group]
    return each.fits and lowest <= each.ratio <= highest


def main() -> int:
    parser = argparse.ArgumentParser("python -m bench.estimates", description=__doc__)
    parser.add_argument("--rows", nargs="+", type=int, choices=rows.published(), metavar="NUMBER")
    parser.add_argument(
        "--fitted", action="store_true", help="leave out the rows that are set aside"
    )
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--plot", type=Path, default=Path("build/estimates.png"))
    parser.add_argument("--save", type=Path, help="add the figures to this JSON file")
    options = parser.parse_args()
    chosen = [rows.published()[number] for number in options.rows or rows.published()]
    chosen = [row for row in chosen if not (options.fitted and row["set_aside"])]
    print(f"{'row, * if set aside':55}{'measured':>11}{'estimated':>11}{'ratio':>7}")
    comparisons = []
    with ThreadPoolExecutor(options.workers) as pool:
        for each in pool.map(rows.compare, chosen):
            print(describe(each), flush=True)
            comparisons.append(each)
    print("", *summarize(comparisons), sep="\n")
    plot(comparisons, options.plot)
    if options.save:
        figures = {
            str(x.row["id"]): {"estimate": x.estimate, "ratio": x.ratio} for x in comparisons
        }
        saved.add(options.save, "estimates", figures)
    if outside := [str(x.row["id"]) for x in comparisons if not is_as_promised(x)]:
        print(f"Said not to fit, or outside the ranges in _accuracy.py: rows {', '.join(outside)}")
    return int(bool(outside))


if __name__ == "__main__":
    sys.exit(main())
