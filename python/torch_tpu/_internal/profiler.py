"""Google's way to take a trace for XProf."""

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity

from torch_tpu._reports import _profiling
from torch_tpu.tpu.profiler import TpuProfilerConfig

__all__ = ["ProfilerActivity", "TpuProfilerConfig", "profile", "xprof_trace_handler"]


@dataclasses.dataclass
class xprof_trace_handler:
    """Says where `profile` writes."""

    dir_name: str | os.PathLike[str]
    worker_rank: str | None = None

    def __call__(self, profile: torch.profiler.profile) -> None:
        folder = Path(self.dir_name).expanduser()
        path = _profiling.xprof_path(folder, self.worker_rank, ".trace.json.gz")
        profile.export_chrome_trace(str(path))


@contextlib.contextmanager
def profile(
    activities: Iterable[ProfilerActivity] | None = None,
    on_trace_ready: xprof_trace_handler | None = None,
) -> Iterator[torch.profiler.profile]:
    config = TpuProfilerConfig(
        run_dir=getattr(on_trace_ready, "dir_name", None),
        worker_rank=getattr(on_trace_ready, "worker_rank", None),
    )
    with torch.profiler.profile(
        activities=activities, on_trace_ready=on_trace_ready, experimental_config=config
    ) as running:
        yield running
