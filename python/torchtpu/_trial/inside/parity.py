"""Compares two runs of a script, call by call, by a sketch of each floating-point result."""

import collections
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_tpu import tpu
from torch_tpu._reports import _location, _profiling
from torchtpu._trial import Report

_SKETCH_SIZE = 64
_TOLERANCES = {False: 1e-3, True: 5e-2}  # by whether a 16-bit float has been seen
# From the first update on, the two runs also differ in their weights.
LATER_SLACK = 10
# Their results are, or may be, memory that nothing has written yet.
_UNWRITTEN = re.compile(r"empty|^(__get__|detach|to|cuda|tpu|cpu|requires_grad_|resize_|Tensor)$")
_DRAWS_IN_PLACE = re.compile(
    r"dropout|rrelu|(normal|uniform|bernoulli|random|exponential|cauchy|geometric)_$"
)


def sketch(tensors: Iterable[Tensor]) -> list[float]:
    """Sums of interleaved parts, which every element enters, and a count of the infinities and
    NaNs.

    Signs that follow no pattern keep a difference as large beside the sums as it is beside the
    whole.
    """
    local = (x.to_local() if hasattr(x, "to_local") else x for x in tensors)
    flat = torch.cat([x.detach().to_dense().cpu().double().flatten() for x in local])
    is_finite = flat.isfinite()
    signs = (
        torch.randint(2, flat.shape, generator=torch.Generator().manual_seed(0), device="cpu") * 2
        - 1
    )
    padded = torch.nn.functional.pad(
        flat.where(is_finite, 0) * signs, (0, -len(flat) % _SKETCH_SIZE)
    )
    return [
        *padded.view(-1, _SKETCH_SIZE).sum(0).tolist(),
        len(flat) - int(is_finite.sum()),
        len(flat),
    ]


def _difference(ours: Sequence[float], theirs: Sequence[float], floor: float) -> float:
    if ours[-2:] != theirs[-2:]:
        return math.inf
    return math.dist(ours[:-2], theirs[:-2]) / (
        math.hypot(*theirs[:-2]) + floor * math.sqrt(theirs[-1]) + 1e-30
    )


def _floats(values: Any) -> list[Tensor]:
    tensors = (x for x in tree_leaves(values) if isinstance(x, Tensor))
    return [
        x
        for x in tensors
        if x.is_floating_point() and x.numel() and not x.is_meta and not x.is_nested
    ]


class Tracer(TorchFunctionMode):
    """Records a reference, or compares with one. Random numbers come from the host in both runs."""

    def __init__(self, reference: dict[str, list[float]] | None, tolerance: float | None) -> None:
        super().__init__()
        self.sketches: dict[str, list[float]] = {}
        self.divergence: Report | None = None
        self.draws_on_device = self.is_paused = False
        self.step = self.compared = 0
        self._reference, self._tolerance, self._has_halves = reference, tolerance, False
        self._occurrences: collections.Counter[str] = collections.Counter()
        self._unmatched: Report | None = None

    @property
    def tolerance(self) -> float:
        return self._tolerance or _TOLERANCES[self._has_halves]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = (
            getattr(func, "_qualified_op_name", None)
            or getattr(func, "_name", None)
            or getattr(func, "__name__", "")
        )
        if self.is_paused or name in ("backward", "grad"):
            return func(*args, **kwargs)
        result = self._call(func, name, args, kwargs)
        results = _floats(result)
        has_view = any(x._is_view() and x.grad_fn is None for x in results)
        if results and not _UNWRITTEN.search(name) and not has_view:
            place = {
                "op": name,
                "location": _location.own_line(),
                "layer": _profiling.running_module(),
            }
            self.note(place, results, floor=1e-3)
            if (node := results[0].grad_fn) and node.name() != "torch::autograd::CopySlices":
                # An op of several parts may end in another node on another device.
                backward = place | {"op": f"the backward of {name} ({node.name()})"}
                node.register_hook(lambda gradients, _: self.note(backward, _floats(gradients)))
        return result

    def _call(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        written = next(iter(_floats((args, kwargs))), None)
        is_in_place = name.endswith("_") or kwargs.get("inplace")
        if (
            is_in_place
            and _DRAWS_IN_PLACE.search(name)
            and written is not None
            and not written.is_cpu
        ):
            self.draws_on_device = True
            with torch.set_grad_enabled(torch.is_grad_enabled() and not written.is_leaf):
                return written.copy_(_on_host(func, args, kwargs))
        before = _random_state()
        result = func(*args, **kwargs)
        drawn = next((x for x in tree_leaves(result) if isinstance(x, Tensor)), None)
        if drawn is None or drawn.is_cpu or is_in_place or _random_state() == before:
            return result
        self.draws_on_device = True
        return tree_map_only(Tensor, lambda x: x.to(drawn.device), _on_host(func, args, kwargs))

    def note(self, place: Report, tensors: Sequence[Tensor], floor: float = 1e-6) -> None:
        """Below `floor`, an element's difference counts in absolute terms."""
        if not tensors or self.divergence:
            return
        self._has_halves |= any(x.element_size() <= 2 for x in tensors)
        key = f"{self.step} {place['location']} {place['op']}"
        self._occurrences[key] += 1
        key += f" {self._occurrences[key]}"
        with torch._C.DisableTorchFunction():
            self.sketches[key] = sketch(tensors)
        if self._reference is None:
            return
        if key not in self._reference:
            is_forward = torch._C._current_autograd_node() is None
            self._unmatched = self._unmatched or (place if is_forward else None)
            return
        self.compared += 1
        difference = _difference(self.sketches[key], self._reference[key], floor)
        if difference > self.tolerance * (LATER_SLACK if self.step else 1):
            culprit = self._unmatched or place
            self.divergence = culprit | {
                "step": self.step + 1,
                "difference": difference if math.isfinite(difference) else None,
                "is_only_on_device": culprit is self._unmatched,
            }
        self._unmatched = None


def _on_host(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    args, kwargs = tree_map_only(Tensor, lambda x: x.to("cpu", copy=True), (args, kwargs))
    with torch._C.DisableTorchFunction():  # a default device is a mode too
        return func(*args, **kwargs | ({"device": "cpu"} if "device" in kwargs else {}))


def _random_state() -> tuple[int, ...]:
    on_cuda = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    return tuple(each.get_offset() for each in (*tpu.default_generators, *on_cuda))
