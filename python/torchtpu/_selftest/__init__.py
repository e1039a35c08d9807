"""`torchtpu selftest`: tries this machine's device, and writes a report that can be sent on.

Each part runs in a process of its own, so a crash or a hang is one more finding. They run one after
another, since only one process may have a TPU open.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torchtpu import _info
from torchtpu._trial import jobs

FORMAT_VERSION = 1
PARTS = ("ops", "runtime", "restart", "speed")
_PART_SECONDS = 900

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
    command.set_defaults(run=run)


def run(output: Path, skip_speed: bool) -> int:
    with output.open("a"):  # so that a wrong path fails now, and not after minutes
        pass
    findings = []
    with tempfile.TemporaryDirectory() as folder:
        for part in PARTS[:-1] if skip_speed else PARTS:
            print(f"Running the part '{part}'", flush=True)
            for finding in _run_part(part, Path(folder)):
                findings.append({"part": part, **finding})
                if words := finding.get("failure") or finding.get("summary"):
                    print(f"  {'FAILED ' * ('failure' in finding)}{finding['name']}: {words}")
    report = {"format": FORMAT_VERSION, "versions": dict(_info.versions()), "findings": findings}
    output.write_text(json.dumps(report, indent=1) + "\n")
    failures = sum("failure" in finding for finding in findings)
    print(f"{len(findings) - failures} passed and {failures} failed. The report is in {output}")
    return int(failures > 0)


def _run_part(part: str, folder: Path) -> Iterator[Finding]:
    results, log = folder / f"{part}.jsonl", folder / f"{part}.log"
    results.touch()
    variables = {
        "TORCH_TPU_CACHE_DIR": str(folder / "cache"),
        "TORCH_TPU_FALLBACK": "error",
        "TORCH_TPU_EAGER_MODE": "fused",
        "TORCH_TPU_BOUNDS": "auto",
    }
    with jobs.started(
        [sys.executable, "-m", __name__, part, str(results)], log, variables
    ) as worker:
        try:
            status = worker.wait(_PART_SECONDS)
            failure = status and f"it ended with status {status}"
        except subprocess.TimeoutExpired:
            failure = f"it did not end within {_PART_SECONDS} seconds"
    findings = [json.loads(line) for line in results.read_text().splitlines()]
    if failure:
        findings.append({"name": "the process", "failure": failure + jobs.last_output(log)})
    for finding in findings:
        if "failure" in finding:
            finding["failure"] = _without_home(finding["failure"])
        yield finding


def _without_home(text: str) -> str:
    home = os.path.expanduser("~").rstrip("/")
    return text.replace(f"{home}/", "~/") if home else text
