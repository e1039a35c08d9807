"""Our own time to record, key, build and print a first step, as a model deepens."""

import collections

import torch
from torch.profiler import ProfilerActivity, profile

from bench import workloads
from torch_tpu import tpu

OWN_SPANS = ("tpu::record", "tpu::cut", "tpu::build", "tpu::print")


def measure(layers: int) -> tuple[dict[str, float], int]:
    """Milliseconds by span, and the number of launches."""
    step = workloads.start(workloads.build("transformer", layers=layers, width=16, batch=1), "tpu")
    tpu.reset_stats()
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.PrivateUse1]) as profiled:
        step()
    times: dict[str, float] = collections.defaultdict(float)
    for event in profiled.key_averages():
        if event.key in OWN_SPANS:
            times[event.key] += event.self_cpu_time_total / 1e3
    return times, tpu.stats()["launches"]


def main() -> None:
    torch.set_num_threads(1)
    measure(1)  # lowers each op, which no later layer pays for
    print(f"layers{''.join(f'{name[5:]:>9}' for name in OWN_SPANS)}   all ms  launches")
    for layers in (4, 40):
        times, launches = measure(layers)
        row = "".join(f"{times[name]:9.2f}" for name in OWN_SPANS)
        print(f"{layers:6}{row}{sum(times.values()):9.2f}{launches:10}", flush=True)


if __name__ == "__main__":
    with tpu.full_compiles():
        main()
