"""Runs each workload on each back end, a round at a time in turn, and prints the ratios."""

import argparse
import json
import math
import os
import select
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from bench import peer

WORKLOADS = ("adds", "mlp", "transformer", "cnn")
CONTENDERS = (
    *("cpu:eager", "ours:fused", "ours:compiled", "ours:strict", "ours:debug"),
    *("google:strict", "google:fused", "google:compiled"),
)
LOSS_TOLERANCE = 1e-3
# The peer can deadlock on this plugin.
ANSWER_SECONDS = 180


class Worker:
    """A process that keeps its workload warm between rounds."""

    def __init__(self, workload: str, contender: str) -> None:
        self.contender = contender
        self.back_end, mode = contender.split(":")
        self.figures: dict[str, Any] = {}
        self.rounds: list[float] = []
        self.failure = ""
        environment = os.environ | {"TORCH_TPU_FALLBACK": "error", "TORCH_TPU_CACHE_DIR": "off"}
        if self.back_end == "cpu":
            environment["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
        if self.back_end == "google":
            environment |= peer.environment()
        python = peer.PYTHON if self.back_end == "google" else sys.executable
        self._errors = tempfile.TemporaryFile("w+")  # noqa: SIM115 (closed in stop)
        # The peer prints to standard output, so answers have a pipe of their own.
        reading, writing = os.pipe()
        self._answers = os.fdopen(reading)
        self._process = subprocess.Popen(
            [python, "-m", "bench.worker", workload, self.back_end, mode, str(writing)],
            pass_fds=[writing],
            cwd=Path(__file__).parent.parent,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=self._errors,
            stderr=self._errors,
            text=True,
        )
        os.close(writing)
        self._receive()

    def _receive(self) -> None:
        is_ready = select.select([self._answers], [], [], ANSWER_SECONDS)[0]
        line = self._answers.readline() if is_ready else ""
        if line:
            self.figures |= json.loads(line)
            return
        self._errors.seek(0)
        last_lines = self._errors.read().strip().splitlines() or ["it exited"]
        self.failure = last_lines[-1] if is_ready else f"no answer in {ANSWER_SECONDS} s"
        self._process.kill()

    def run_round(self) -> None:
        if self.failure:
            return
        print(file=self._process.stdin, flush=True)
        self._receive()
        if not self.failure:
            self.rounds.append(self.figures["seconds"])

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        self._answers.close()
        self._errors.close()


def measure(workload: str, contenders: list[str], rounds: int) -> list[Worker]:
    workers: list[Worker] = []
    try:
        workers.extend(Worker(workload, contender) for contender in contenders)
        for _ in range(rounds):
            for worker in workers:
                worker.run_round()
    finally:
        for worker in workers:
            worker.stop()
    return workers


def ratio(worker: Worker, baseline: Worker) -> float:
    """Round by round, so that a slow spell of the machine falls on both."""
    return statistics.median(a / b for a, b in zip(worker.rounds, baseline.rounds, strict=False))


def has_losses_of(worker: Worker, reference: Worker) -> bool:
    pairs = zip(worker.figures["losses"], reference.figures["losses"], strict=True)
    return all(math.isclose(a, b, rel_tol=LOSS_TOLERANCE) for a, b in pairs)


def report(workload: str, workers: list[Worker]) -> bool:
    """Prints a table, and tells whether all of our modes ran with the CPU's losses."""
    cpu, fused = workers[:2]
    print(f"\n{workload:<16} steady ms  x fused  first s  first 3 s  programs  peak MiB  losses")
    all_right = True
    for worker in workers:
        figures = worker.figures
        is_right = not worker.failure and not cpu.failure and has_losses_of(worker, cpu)
        all_right &= is_right or worker.back_end == "google"
        if not worker.rounds:
            print(f"{worker.contender:<16} failed: {worker.failure}")
            continue
        print(
            f"{worker.contender:<16} {1e3 * statistics.median(worker.rounds):9.3f}"
            f"{ratio(worker, fused) if fused.rounds else math.nan:9.2f}"
            f"{figures['first_seconds']:9.2f}{figures['first_three_seconds']:11.2f}"
            f"{figures['programs']:10}{figures['peak_bytes'] >> 20:10}"
            f"  {worker.failure or ('match' if is_right else 'DIFFER')}",
            flush=True,
        )
    return all_right


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--beside", nargs="*", choices=CONTENDERS[2:], default=CONTENDERS[2:])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--no-peer", action="store_true", help="leave out Google's torch-tpu")
    options = parser.parse_args()
    contenders = [*CONTENDERS[:2], *options.beside]
    ours = [contender for contender in contenders if not contender.startswith("google")]
    if options.no_peer:
        contenders = ours
    if contenders != ours:
        try:
            peer.install()
        except (OSError, subprocess.CalledProcessError) as error:
            print(f"Going on without the peer: {error}", file=sys.stderr)
            contenders = ours
    print("Times on this machine. Without a TPU they are those of XLA's CPU plugin, not a TPU's.")
    results = [
        report(name, measure(name, contenders, options.rounds)) for name in options.workloads
    ]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
