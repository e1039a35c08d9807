"""A DDP step of two processes on this machine: on the device, and on the CPU with Gloo."""

import argparse
import os
import statistics
import tempfile
import time

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import spawn
from torch.nn.parallel import DistributedDataParallel

from bench import workloads

RANKS, ROUNDS, ROUND_SECONDS = 2, 7, 0.5


def time_steps(step: workloads.Step, count: int) -> float:
    dist.barrier()
    start = time.perf_counter()
    for _ in range(count):
        step()
    return (time.perf_counter() - start) / count


def compare(name: str) -> str:
    steps = [workloads.prepare(name, device, DistributedDataParallel) for device in ("cpu", "tpu")]
    losses = [[step() for _ in range(4)] for step in steps]
    torch.testing.assert_close(losses[1], losses[0], rtol=1e-3, atol=0)
    count = torch.tensor(max(2, int(ROUND_SECONDS / time_steps(steps[0], 2))))
    dist.broadcast(count, 0)
    rounds = [[time_steps(step, int(count)) for step in steps] for _ in range(ROUNDS)]
    cpu, ours = map(statistics.median, zip(*rounds, strict=True))
    ratio = statistics.median(ours / cpu for cpu, ours in rounds)
    return f"{name:<14}{1e3 * cpu:9.2f}{1e3 * ours:9.2f}{ratio:9.2f}"


def run_rank(rank: int, store: str, names: list[str]) -> None:
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cores[rank::RANKS] or cores)
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    dist.init_process_group("cpu:gloo,tpu:tpu_dist", f"file://{store}", None, RANKS, rank)
    for name in names:
        line = compare(name)
        if rank == 0:
            print(line, flush=True)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.ddp", description=__doc__)
    names = ["mlp", "transformer", "cnn"]
    parser.add_argument(
        "--workloads", nargs="+", choices=[*names, "resnet", "llama"], default=names
    )
    options = parser.parse_args()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    print("workload         CPU ms  ours ms    x CPU", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        spawn(run_rank, (f"{folder}/store", options.workloads), RANKS)


if __name__ == "__main__":
    main()
