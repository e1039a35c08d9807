"""Settings for torch.profiler. See docs/profiling.md."""

import os
from collections.abc import Mapping

import torch

from torch_tpu._reports import _profiling

__all__ = ["TpuProfilerConfig", "named_scope"]


def named_scope(name: str) -> torch.profiler.record_function:
    """Names a block or a function, on the timeline and in the programs of a profile."""
    return torch.profiler.record_function(name)


class TpuProfilerConfig(torch._C._profiler._ExperimentalConfig):
    """The `experimental_config` of torch.profiler.profile, for libtpu's own trace."""

    def __init__(
        self,
        *,
        host_tracer_level: int = 2,
        device_tracer_level: int = 1,
        python_tracer_level: int = 0,
        run_dir: str | os.PathLike[str] | None = None,
        worker_rank: str | int | None = None,
        experimental_options: Mapping[str, bool | int | str] | None = None,
        check_experimental_options: bool = True,
    ) -> None:
        levels = (host_tracer_level, device_tracer_level, python_tracer_level)
        if not all(isinstance(level, int) and level >= 0 for level in levels):
            raise ValueError(f"Tracer levels are integers from 0 up, not {levels}.")
        rank = None if worker_rank is None else str(worker_rank)
        if rank is not None and os.sep in rank:
            raise ValueError(f"worker_rank goes into a file's name, so it cannot be {rank!r}.")
        advanced = dict(experimental_options or {})
        for key, value in advanced.items():
            if not isinstance(key, str) or not isinstance(value, int | str):
                raise TypeError(
                    f"An experimental option is a named bool, int or str, not {key!r}: {value!r}."
                )
        if advanced:
            advanced["check_experimental_options"] = bool(check_experimental_options)
        folder = None if run_dir is None else os.path.expanduser(run_dir)
        config = _profiling.Config(*levels, folder, rank, advanced)
        super().__init__(custom_profiler_config=config.encode())
