"""The task of each stage of `torchtpu pilot`: runs the script somewhere, and times its steps."""

import contextlib
import dataclasses
import json
import math
import resource
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torch_tpu import tpu
from torch_tpu._reports import _location
from torchtpu import _cuda
from torchtpu._trial import TRACED_STEPS, Report
from torchtpu._trial.inside import Job, checkpoints, parity
from torchtpu._trial.inside.steps import Steps


@dataclasses.dataclass
class Settings:
    mode: str  # "baseline", "strict", "fused" or "compiled"
    trace: str | None = None  # a file that the baseline writes, and that another mode compares with
    tolerance: float | None = None
    checkpoint: str | None = None  # written after two steps, or loaded there if it exists


class _Stage(Steps):
    def __init__(self, job: Job, settings: Settings, device: str) -> None:
        super().__init__(job)
        self.settings, self.device = settings, device
        self.losses: list[Tensor] = []
        self.seconds: list[float] = []
        self.compiles: list[int] = []  # by the end of each step
        self.init_seconds = self._latency = 0.0
        self.checkpoint_step: int | None = None
        self.tracer: parity.Tracer | None = None
        self._is_tracing = False
        self._clock = self._call_clock = time.perf_counter()
        if settings.trace:
            is_baseline = settings.mode == "baseline"
            reference = None if is_baseline else json.loads(Path(settings.trace).read_text())
            self.tracer = parity.Tracer(reference, settings.tolerance)
            self.tracer.__enter__()  # type: ignore[no-untyped-call]
            self._is_tracing = True

    def _now(self) -> float:
        if self.device != "cpu":
            torch.get_device_module(self.device).synchronize()
        return time.perf_counter()

    @contextlib.contextmanager
    def _off_the_clock(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._clock += self._now() - start

    def on_first_call(self) -> None:
        now = self._now()
        self.init_seconds, self._clock = now - self._clock, now

    def on_new_model(self, model: nn.Module) -> None:
        if self.settings.mode == "compiled":
            model.forward = torch.compile(model.forward, backend="tpu")

    def on_call(self) -> None:
        self._call_clock = time.perf_counter()

    def on_return(self) -> None:
        if not self.optimizers:
            self._latency = self._now() - self._call_clock

    def on_backward(self, loss: Tensor) -> None:
        if loss.numel() == 1:
            self.losses.append(loss.detach())

    def _note(self, op: str, tensors: list[Tensor], floor: float) -> None:
        if self.tracer:
            self.tracer.note(
                {"op": op, "location": _location.own_line(), "layer": ""}, tensors, floor
            )

    def on_update(self, optimizer: torch.optim.Optimizer) -> None:
        if self.tracer and self._is_tracing:
            self.tracer.is_paused = True  # its ops differ from device to device
            gradients = [x.grad for x in _weights(optimizer) if x.grad is not None]
            self._note("the backward pass", gradients, floor=1e-6)

    def on_updated(self, optimizer: torch.optim.Optimizer) -> None:
        if self.tracer and self._is_tracing:
            self._note(f"{type(optimizer).__name__}.step", _weights(optimizer), floor=1e-2)
            self.tracer.is_paused = False

    def on_step(self) -> None:
        now = self._now()
        self.seconds.append(
            self._latency if self._latency and not self.optimizers else now - self._clock
        )
        self.compiles.append(tpu.stats()["compiles"])
        self._clock = now
        if self.tracer:
            self.tracer.step = self.count
        if self.count == TRACED_STEPS and self.tracer and self.settings.mode == "baseline":
            self.stop_tracing()
        if self.settings.checkpoint and self.optimizers and self.count == TRACED_STEPS - 1:
            self.checkpoint_step, path = self.count, Path(self.settings.checkpoint)
            with self._off_the_clock():
                (checkpoints.restore if path.exists() else checkpoints.save)(self, path)

    def stop_tracing(self) -> None:
        if self.tracer and self._is_tracing:
            self.tracer.__exit__(None, None, None)  # type: ignore[no-untyped-call]
            self._is_tracing = False


def _weights(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _finite(number: float) -> float | None:
    return number if math.isfinite(number) else None


def _peak_bytes(device: str) -> int:
    if device == "cpu":
        return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return int(torch.get_device_module(device).max_memory_allocated())


def _replicated_weights(stage: _Stage) -> list[float]:
    whole = [x for model in stage.models for x in model.parameters() if type(x) is nn.Parameter]
    is_flat = any(hasattr(x, "_fsdp_flattened") or hasattr(x, "_is_flat_param") for x in whole)
    return parity.sketch(whole) if whole and not is_flat else []


def run(job: Job, **fields: Any) -> Report:
    settings, device = Settings(**fields), "tpu"
    if settings.mode == "baseline":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    else:
        tpu.init()
        tpu.set_eager_mode("strict" if settings.mode == "strict" else "fused")
    _cuda.redirect(device)
    stage = _Stage(job, settings, device)
    stage.run()
    stage.stop_tracing()
    stats = tpu.stats()
    job.require_device(device != "tpu" or stats["ops"] > 0)
    result = {
        "platform": tpu.platform() if device == "tpu" else device,
        "trains": bool(stage.optimizers),
        "batch_size": stage.batch_size,
        "losses": [_finite(loss.item()) for loss in stage.losses],
        "step_seconds": stage.seconds,
        "compiles": stage.compiles,
        "init_seconds": stage.init_seconds,
        "compile_seconds": stats["compile_seconds"],
        "peak_bytes": _peak_bytes(device),
        "checkpoint_step": stage.checkpoint_step,
        "unowned_weights": checkpoints.unowned_weights(stage),
        "weights": _replicated_weights(stage),
    }
    if (tracer := stage.tracer) and settings.trace:
        if settings.mode == "baseline":
            Path(settings.trace).write_text(json.dumps(tracer.sketches))
        result |= {
            "divergence": tracer.divergence,
            "compared": tracer.compared,
            "loss_tolerance": tracer.tolerance * parity.LATER_SLACK,
            "draws_on_device": tracer.draws_on_device,
        }
    return result
