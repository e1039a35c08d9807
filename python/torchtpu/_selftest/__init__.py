"""`torchtpu selftest`: tries this machine's device, and writes a report that can be sent on.

Each part runs in a process of its own, so a crash or a hang is one more finding, and a new process
goes on from the next check. They run one after another, since only one may have a TPU open.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torchtpu import _info
from torchtpu._trial import jobs

FORMAT_VERSION = 1
PARTS = ("ops", "runtime", "restart", "kernels", "speed")
_PART_SECONDS = 900
_MAX_PROCESSES_A_PART = 4
_POLL_SECONDS = 0.2

Finding = dict[str, Any]
Checks = dict[str, Callable[[], Finding | None]]  # each raises if it fails


def add_command(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    command = commands.add_parser(
        "selftest", help="compare this device with the CPU, time it, and write a report"
    )
    command.add_argument(
        "--output", type=Path, default=Path("torchtpu-selftest.json"), help="the report's file"
    )
    command.add_argument("--skip-speed", action="store_true", help="leave out the benchmark")
    command.add_argument(
        "--timeout", type=float, metavar="SECONDS", help="write the report within this time"
    )
    command.set_defaults(run=run)


def run(output: Path, skip_speed: bool, timeout: float | None = None) -> int:
    if timeout is not None and not timeout > 0:
        raise ValueError(f"--timeout should be a positive number of seconds, not {timeout}")
    deadline = time.monotonic() + (timeout or math.inf)
    patience = timeout / 4 if timeout else _PART_SECONDS  # for one check
    with output.open("a"):  # so that a wrong path fails now, and not after minutes
        pass
    findings = []
    with tempfile.TemporaryDirectory() as folder:
        for part in PARTS[:-1] if skip_speed else PARTS:
            print(f"Running the part '{part}'", flush=True)
            # The first part is the longest, and must leave time for the others.
            seconds = (deadline - time.monotonic()) * (0.6 if part == PARTS[0] else 1)
            for finding in _run_part(part, Path(folder), min(seconds, _PART_SECONDS), patience):
                findings.append({"part": part, **finding})
                if words := finding.get("failure") or finding.get("summary"):
                    print(f"  {'FAILED ' * ('failure' in finding)}{finding['name']}: {words}")
    report = {"format": FORMAT_VERSION, "versions": dict(_info.versions()), "findings": findings}
    output.write_text(json.dumps(report, indent=1) + "\n")
    failures = sum("failure" in finding for finding in findings)
    print(f"{len(findings) - failures} passed and {failures} failed. The report is in {output}")
    return int(failures > 0)


def _run_part(part: str, folder: Path, seconds: float, patience: float) -> Iterator[Finding]:
    deadline, done = time.monotonic() + seconds, 0
    for _ in range(_MAX_PROCESSES_A_PART):
        if time.monotonic() >= deadline:
            break
        lines, failure = _run_process(part, done, folder, deadline, patience)
        findings = [line for line in lines if "name" in line]
        culprit = lines[-1].get("starting") if lines else None
        if failure:
            findings.append({"name": culprit or "the process", "failure": failure})
        for finding in findings:
            if "failure" in finding:
                finding["failure"] = _without_home(finding["failure"])
            yield finding
        if not (failure and culprit and lines[-1]["left"]):
            return
        done += len(findings)
    cause = "there was no time left" if time.monotonic() >= deadline else "too many crashed or hung"
    yield {"name": f"the rest of '{part}'", "failure": f"its checks were not run: {cause}"}


def _run_process(
    part: str, skipped: int, folder: Path, deadline: float, patience: float
) -> tuple[list[Finding], str]:
    """The lines that it wrote, and why it failed if it did."""
    results, log = folder / f"{part}.jsonl", folder / f"{part}.log"
    results.write_text("")
    variables = {
        "TORCH_TPU_CACHE_DIR": str(folder / "cache"),
        "TORCH_TPU_FALLBACK": "error",
        "TORCH_TPU_EAGER_MODE": "fused",
        "TORCH_TPU_BOUNDS": "auto",
    }
    with jobs.started(_command(part, skipped, results), log, variables) as worker:
        failure = _wait(worker, results, deadline, patience)
    lines = [json.loads(line) for line in results.read_text().split("\n")[:-1]]
    return lines, failure and failure + jobs.last_output(log)


def _command(part: str, skipped: int, results: Path) -> list[str]:
    return [sys.executable, "-m", __name__, part, str(skipped), str(results)]


def _wait(
    worker: "subprocess.Popen[bytes]", results: Path, deadline: float, patience: float
) -> str:
    size, last_progress = 0, time.monotonic()
    while (status := worker.poll()) is None:
        time.sleep(_POLL_SECONDS)
        if size < (size := results.stat().st_size):
            last_progress = time.monotonic()
        if time.monotonic() > deadline:
            return "the time for its part ran out"
        if time.monotonic() > last_progress + patience:
            return f"it did not end within {patience:.0f} seconds"
    return f"it ended with status {status}" if status else ""


def _without_home(text: str) -> str:
    home = os.path.expanduser("~").rstrip("/")
    return text.replace(f"{home}/", "~/") if home else text
