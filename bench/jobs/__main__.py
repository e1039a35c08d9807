"""Times whole programs, each in a new process: with an empty cache, and again with a full one."""

import argparse
import contextlib
import json
import math
import os
import resource
import signal
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from bench import peer
from bench.jobs.programs import JOBS

COLUMNS = ("cold", "warm", "inductor", "google")
TOLERANCE = 1e-3


def processor_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def run(name: str, contender: str, cache: str, timeout: float) -> dict[str, Any]:
    """Has `seconds` and `numbers`, or else a `failure`."""
    variables = {
        "TORCH_TPU_CACHE_DIR": f"{cache}/ours",
        "TORCH_TPU_FALLBACK": "error",
        "TORCHINDUCTOR_CACHE_DIR": f"{cache}/inductor",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",  # its workers' time would not be counted
        "HF_HUB_OFFLINE": "1",
    }
    python = sys.executable
    if contender == "google":
        python, variables = str(peer.python(contender)), peer.environment(contender)
    start = processor_seconds()
    with subprocess.Popen(
        [python, "-m", "bench.jobs.one", name, contender],
        cwd=Path(__file__).parents[2],
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output, errors = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            return {"failure": f"not done in {timeout:.0f} s"}
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    if process.returncode:
        return {"failure": (errors.strip().splitlines() or ["it crashed"])[-1]}
    figures: dict[str, Any] = json.loads(output.splitlines()[-1])
    return figures | {"seconds": processor_seconds() - start}


def measure(name: str, columns: list[str], timeout: float) -> dict[str, dict[str, Any]]:
    with tempfile.TemporaryDirectory() as cache:
        row = {"cpu": run(name, "cpu", cache, timeout)}
        if "failure" in row["cpu"]:
            raise SystemExit(f"{name} fails on PyTorch's CPU: {row['cpu']['failure']}")
        if "warm" in columns and "cold" not in columns:
            run(name, "ours", cache, timeout)
        for column in columns:
            row[column] = run(
                name, "ours" if column in ("cold", "warm") else column, cache, timeout
            )
    for figures in row.values():
        pairs = zip(figures.get("numbers", ()), row["cpu"]["numbers"], strict=False)
        if not all(math.isclose(own, right, rel_tol=TOLERANCE) for own, right in pairs):
            figures["failure"] = f"it gives {figures['numbers']}, not {row['cpu']['numbers']}"
    return row


def main() -> int:
    parser = argparse.ArgumentParser("python -m bench.jobs", description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--columns", nargs="+", choices=COLUMNS, default=COLUMNS)
    parser.add_argument("--timeout", type=float, default=120, help="seconds for each process")
    options = parser.parse_args()
    columns = [column for column in COLUMNS if column in options.columns]
    if "google" in columns:
        peer.install("google")
    print("Processor time of the whole process, over that of PyTorch's CPU.")
    print(f"{'job':18}{'CPU, s':>7}{''.join(f'{column:>10}' for column in columns)}")
    ratios: dict[str, list[float]] = {column: [] for column in columns}
    failures = []
    for name in options.jobs:
        row = measure(name, columns, options.timeout)
        line = f"{name:18}{row['cpu']['seconds']:7.1f}"
        for column in columns:
            if failure := row[column].get("failure"):
                failures.append((column, f"{name}, {column}: {failure}"))
            else:
                ratios[column].append(row[column]["seconds"] / row["cpu"]["seconds"])
            line += f"{'none':>10}" if failure else f"{ratios[column][-1]:10.2f}"
        print(line, flush=True)
    means = (statistics.geometric_mean(each) if each else math.nan for each in ratios.values())
    print(f"{'geometric mean':25}{''.join(f'{mean:10.2f}' for mean in means)}")
    print(*(message for _, message in failures), sep="\n")
    return any(column in ("cold", "warm") for column, _ in failures)


if __name__ == "__main__":
    sys.exit(main())
