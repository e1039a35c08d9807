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

from bench import peer, saved
from bench.accelerator.sizes import WORKLOADS
from bench.saved import Results

CONTENDERS = (
    *("cpu:eager", "ours:fused", "ours:compiled", "ours:strict", "ours:debug"),
    *("google:strict", "google:fused", "google:compiled"),
    *("cpu:inductor", "xla:lazy", "jax:jit", "floor"),
)
LOSS_TOLERANCE = 1e-3
BFLOAT16_LOSS_TOLERANCE = 1e-2  # for "llama"; that is under three units in the last place
# Google's peer can deadlock on this plugin.
ANSWER_SECONDS = 300


def back_end_of(contender: str) -> str:
    return contender.partition(":")[0]


class Worker:
    """A process that keeps its workload warm between rounds."""

    def __init__(self, workload: str, contender: str) -> None:
        self.contender = contender
        self.back_end = back_end_of(contender)
        self.figures: dict[str, Any] = {}
        self.rounds: list[float] = []
        self.failure = ""
        environment = os.environ | {"TORCH_TPU_CACHE_DIR": "off"}
        if self.back_end in ("cpu", "jax"):
            environment["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
        python = Path(sys.executable)
        if self.back_end in peer.FOLDERS:
            environment |= peer.environment(self.back_end)
            python = peer.python(self.back_end)
        self._errors = tempfile.TemporaryFile("w+")  # noqa: SIM115 (closed in stop)
        # The peer prints to standard output, so answers have a pipe of their own.
        reading, writing = os.pipe()
        self._answers = os.fdopen(reading)
        self._process = subprocess.Popen(
            [python, "-m", "bench.worker", workload, contender, str(writing)],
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


def has_losses_of(worker: Worker, reference: Worker, workload: str) -> bool:
    if worker.failure or reference.failure:
        return False
    tolerance = BFLOAT16_LOSS_TOLERANCE if workload == "llama" else LOSS_TOLERANCE
    pairs = zip(worker.figures["losses"], reference.figures["losses"], strict=True)
    return all(math.isclose(a, b, rel_tol=tolerance) for a, b in pairs)


def summarize(workload: str, workers: list[Worker]) -> Results:
    cpu, fused = workers[:2]
    results: Results = {}
    for worker in workers:
        figures = results[worker.contender] = worker.figures | {"failure": worker.failure}
        if worker.rounds:
            figures["seconds"] = statistics.median(worker.rounds)
            figures["ratio"] = ratio(worker, fused) if fused.rounds else math.nan
        figures["is_right"] = worker.back_end == "floor" or has_losses_of(worker, cpu, workload)
    return results


def report(workload: str, results: Results) -> None:
    print(f"\n{workload:<16} steady ms  x fused  first s  first 3 s  programs  peak MiB  losses")
    for contender, figures in results.items():
        if "seconds" not in figures:
            print(f"{contender:<16} failed: {figures['failure'][:200]}")
            continue
        line = f"{contender:<16} {1e3 * figures['seconds']:9.3f}{figures['ratio']:9.2f}"
        if "losses" in figures:
            line += (
                f"{figures['first_seconds']:9.2f}{figures['first_three_seconds']:11.2f}"
                f"{figures['programs']:10}{figures['peak_bytes'] >> 20:10}"
                f"  {figures['failure'] or ('match' if figures['is_right'] else 'DIFFER')}"
            )
        print(line, flush=True)


def is_installed(back_end: str) -> bool:
    try:
        peer.install(back_end)
    except (OSError, subprocess.CalledProcessError) as error:
        print(f"Going on without the peer {back_end}: {error}", file=sys.stderr)
        return False
    return True


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--beside", nargs="*", choices=CONTENDERS[2:], default=CONTENDERS[2:])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument(
        "--no-peer", action="store_true", help="leave out Google's torch-tpu and torch-xla"
    )
    parser.add_argument("--save", type=Path, help="add the figures to this JSON file")
    options = parser.parse_args()
    contenders = [*CONTENDERS[:2], *options.beside]
    peers = sorted(peer.FOLDERS.keys() & set(map(back_end_of, contenders)))
    missing = [name for name in peers if options.no_peer or not is_installed(name)]
    contenders = [contender for contender in contenders if back_end_of(contender) not in missing]
    print("Times on this machine. Without a TPU they are those of XLA's CPU plugin, not a TPU's.")
    all_right = True
    for name in options.workloads:
        results = summarize(name, measure(name, contenders, options.rounds))
        report(name, results)
        if options.save:
            saved.add(options.save, name, results)
        all_right &= all(results[c]["is_right"] for c in contenders if back_end_of(c) == "ours")
    return 0 if all_right else 1


if __name__ == "__main__":
    sys.exit(main())
