"""Notes what each step of a script asks of the device, and from where."""

import bisect
import dataclasses
import functools
import math
import re
import time
from typing import NamedTuple

import torch
from torch import Tensor, nn

from torch_tpu import _core, tpu
from torch_tpu._ops import _fallback
from torch_tpu._reports import _location, _profiling
from torch_tpu._startup import _runtime
from torchtpu._trial.inside import Job, parallelism, shapes_alone
from torchtpu._trial.inside.steps import Steps

_EVENTS_OF_A_LARGE_STEP = 4096
_ITEM_BYTES = {"Long": 8, "Double": 8, "Half": 2, "BFloat16": 2, "Byte": 1, "Char": 1, "Bool": 1}
_TYPE = re.compile(r"(\w+)\[([\d, ]*)\]")


@dataclasses.dataclass(frozen=True)
class Event:
    kind: str  # "op", "upload", "read" or "fallback"
    text: str  # such as "mm(Float[8, 64], Float[64, 2])"
    location: str
    layer: str
    phase: str  # "forward", "backward", "recomputation" or "update"
    number: int = 0  # an op's, as its program's locations have it
    moves_weights: bool = False  # it is a collective of FSDP's or of DDP's

    @property
    def is_backward(self) -> bool:
        return self.phase in ("backward", "recomputation")

    @property
    def name(self) -> str:
        return self.text.partition("(")[0]

    @functools.cached_property
    def types(self) -> list[tuple[str, tuple[int, ...]]]:
        return [
            (dtype, tuple(map(int, re.findall(r"\d+", sizes))))
            for dtype, sizes in _TYPE.findall(self.text)
        ]


class Launch(NamedTuple):
    program: int  # a handle, which the capture keeps alive
    other_bytes: int


@dataclasses.dataclass
class Step:
    events: list[Event] = dataclasses.field(default_factory=list)
    launches: list[Launch] = dataclasses.field(default_factory=list)
    host_seconds: float = 0  # of this thread, without waits and without the watching
    batch_size: int | None = None
    calls: int = 0  # of the model, which are several under gradient accumulation
    examples: int = 0  # of them all
    tokens: int = 0
    state_bytes: int = 0  # held when it first calls the model, but for that call's inputs
    held_bytes: int = 0  # at its end
    eager_peak_bytes: int = 0  # as if no op were fused

    def of_kind(self, kind: str) -> list[Event]:
        return [event for event in self.events if event.kind == kind]

    @property
    def uploaded_bytes(self) -> int:
        types = (each for event in self.of_kind("upload") for each in event.types)
        return sum(_ITEM_BYTES.get(dtype, 4) * math.prod(shape) for dtype, shape in types)


class Watch(Steps):
    def __init__(self, job: Job, target: _core.Target, shapes_only: bool) -> None:
        super().__init__(job)
        self.setup = Step()
        self.steps: list[Step] = []
        self.ops: dict[int, Event] = {}
        self._step = Step()
        self._forward: list[tuple[int, Event]] = []  # by autograd's sequence number
        self._launch_count = 0
        self._has_run_backward = False  # since the model was last called
        self._clock = time.thread_time()
        tpu.init()
        _core.check("tt_assume_target", target.name.encode())
        _core.disable({*_core.disabled(), *_core.FIRST_TIERS})  # a steady step is priced
        self._drops_data = shapes_only
        self._untouched = shapes_alone.drop_data() if shapes_only else None
        self._capture = _core.begin_capture()
        _runtime.watch_work(self._take)
        _fallback.watchers.append(functools.partial(self._note, "fallback"))

    def run(self) -> None:
        super().run()
        self._touch_the_host_again()
        _runtime.watch_work(None)

    def _touch_the_host_again(self) -> None:
        if self._untouched:
            self._untouched.__exit__(None, None, None)  # type: ignore[no-untyped-call]
            self._untouched = None

    def _take(self, message: str) -> None:
        start = time.thread_time()
        kind, _, text = message.partition(" ")
        number, text = text.split(" ", 1) if kind == "op" else ("0", text)
        self._note(kind, _location.user_location() if kind == "read" else text, int(number))
        self._clock += time.thread_time() - start

    def _note(self, kind: str, text: str, number: int = 0) -> None:
        node = torch._C._current_autograd_node()
        moves_weights = text.startswith("torchtpu::collective") and parallelism.is_moving_weights()
        if node is not None and self._forward:
            at = bisect.bisect_left(self._forward, node._sequence_nr(), key=lambda each: each[0])
            origin = self._forward[min(at, len(self._forward) - 1)][1]
            phase = "recomputation" if torch.is_grad_enabled() else "backward"
            event = Event(kind, text, origin.location, origin.layer, phase, number, moves_weights)
        else:
            layer = "the optimizer" if self.is_optimizing else _profiling.running_module()
            is_late = self.is_optimizing or (self._has_run_backward and not layer)
            phase = "update" if is_late else "forward"
            event = Event(kind, text, _location.own_line(), layer, phase, number, moves_weights)
            if kind == "op":
                self._forward.append((torch._C._autograd._get_sequence_nr() - 1, event))
        self._step.events.append(event)
        self.ops[number] = event

    def _close(self) -> Step:
        step, self._step = self._step, Step()
        step.host_seconds, self._clock = time.thread_time() - self._clock, time.thread_time()
        first, self._launch_count = (
            self._launch_count,
            _core.call("tt_capture_count", self._capture),
        )
        step.launches = [
            Launch(*(_core.call(f"tt_capture_{part}", self._capture, i) for part in Launch._fields))
            for i in range(first, self._launch_count)
        ]
        step.batch_size = self.batch_size
        step.held_bytes, step.eager_peak_bytes = tpu.memory_allocated(), tpu.max_memory_allocated()
        tpu.reset_peak_memory_stats()
        return step

    def on_first_call(self) -> None:
        self._touch_the_host_again()
        if not self.steps:
            self.setup = self._close()

    def on_new_model(self, model: nn.Module) -> None:
        if self._drops_data:
            shapes_alone.write_weights(model)

    def on_call(self) -> None:
        self._has_run_backward = False
        self._step.state_bytes = self._step.state_bytes or max(
            0, tpu.memory_allocated() - self.input_bytes
        )
        self._step.calls += 1
        self._step.examples += self.batch_size or 0
        self._step.tokens += self.token_count

    def on_backward(self, loss: Tensor) -> None:
        self._has_run_backward = True

    def on_step(self) -> None:
        self._touch_the_host_again()
        _core.check("tt_end_step")
        self.steps.append(self._close())
        if self.job.may_stop_early and self._has_settled():
            self.job.steps = self.count

    def _has_settled(self) -> bool:
        """Only a large model is cut short: more steps show more of a script's habits."""
        programs = [[launch.program for launch in step.launches] for step in self.steps[1:][-2:]]
        is_large = len(self.steps[-1].events) > _EVENTS_OF_A_LARGE_STEP
        return is_large and len(programs) == 2 and programs[0] == programs[1]

    @property
    def later_steps(self) -> list[Step]:
        """The first step makes the optimizer's state, and the second may still differ."""
        return self.steps[2:] or self.steps[-1:]

    @property
    def host_seconds(self) -> float:
        return min(step.host_seconds for step in self.later_steps)

    @property
    def traced_ops(self) -> list[Event]:
        """A compiled region shows its ops only while it is traced."""
        return [op for op in self.steps[0].of_kind("op") if not op.number]

    @property
    def larger_start(self) -> Step | None:
        """An early call that needs more than the steady ones, as a prompt does before decoding."""
        early = max(self.steps[:2], key=lambda step: step.eager_peak_bytes)
        is_larger = early.eager_peak_bytes > self.steady.eager_peak_bytes
        return early if is_larger and early.tokens != self.steady.tokens else None

    @functools.cached_property
    def recomputes(self) -> bool:
        return any(event.phase == "recomputation" for event in self.steady.events)

    @functools.cached_property
    def steady(self) -> Step:
        """The last of the largest."""
        return max(
            reversed(self.later_steps),
            key=lambda step: (bool(step.launches), step.eager_peak_bytes),
        )
