"""Builds torchtpu from what is installed, tries it on this machine's TPU or GPU beside its own
PyTorch and JAX, and writes one report. It uses no network."""

import argparse
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from bench.accelerator import ROOT, kit, page, report, sizes, stages

CONTENDERS = ("fused", "eager", "jax", "inductor", "compiled")
STAGE_SECONDS = 450  # ending a process that hangs takes a few more


def positive(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise ValueError(text)
    return float(text)


def folder(text: str) -> Path:
    return Path(text).expanduser().resolve()


def parse_options(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m bench.accelerator", description=__doc__)
    names = f"{', '.join(page.STAGES)}, and bench for all its parts"
    parser.add_argument("stages", nargs="*", help=f"any of {names} (default: all, in a new report)")
    parser.add_argument("--output", type=folder, default=ROOT / "build" / "accelerator-report")
    parser.add_argument("--kit", type=folder, default=kit.FOLDER)
    parser.add_argument("--seconds", type=positive, default=STAGE_SECONDS, help="for each stage")
    parser.add_argument("--memory", type=positive, help="GiB to size for (default: the device's)")
    parser.add_argument("--workloads", nargs="+", choices=sizes.WORKLOADS, default=sizes.WORKLOADS)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS[:-1])
    options = parser.parse_args(arguments)
    if unknown := set(options.stages) - {*page.STAGES, "bench"}:
        parser.error(f"there is no stage {min(unknown)}. The stages are {names}")
    return options


def chosen_stages(options: argparse.Namespace) -> list[str]:
    asked = set(options.stages or page.STAGES)
    if "bench" in asked:
        asked.update(sizes.PARTS)
    idle = {name for name, part in sizes.PARTS.items() if not set(part) & set(options.workloads)}
    return [stage for stage in page.STAGES if stage in asked - idle]


def main(arguments: Sequence[str]) -> int:
    options = parse_options(arguments)
    if not (chosen := chosen_stages(options)):
        raise SystemExit(
            "None of those workloads is in those stages. The stage bench has them all."
        )
    options.output.mkdir(parents=True, exist_ok=True)
    if not options.stages:
        report.set_aside(options.output)
    run = stages.Run(options)
    # A stage that is run alone builds too, within its own time.
    if run.prepare():
        for stage in chosen:
            if stage != "build":
                run.stage(stage)
            run.restart_the_clock()
    print(f"\n{page.headline(run.report)}\nThe report is {options.output / report.PAGE}")
    return int(any(page.outcome(run.report, stage) != "passed" for stage in ("build", *chosen)))


if __name__ == "__main__":
    # The children are in sessions of their own, and one that was left would hold the device.
    # A background job starts with SIGINT ignored, and would pass that on to them.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        sys.exit(main(sys.argv[1:]))
    except OSError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
