"""Repeats the ops of a function that calls collectives, which a trace cannot hold. The ops are
written down once, and then each stretch between two collectives becomes a trace."""

import contextlib
import contextvars
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed._tools import fake_collectives  # noqa: F401 - their meta kernels
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_tpu import _C, _core

_COLLECTIVES = "c10d"
_OWN_OPS = ("aten", "torchtpu")  # any other library's are Python, and may hide a collective

_listener: contextvars.ContextVar["_Listener"] = contextvars.ContextVar("listener")


def is_on_device(value: object) -> bool:
    return isinstance(value, Tensor) and value.device.type == "tpu"


class _Slot(int):
    """Stands for a tensor, by the order in which they were met."""


def _slots_in(values: object) -> list[_Slot]:
    return [x for x in tree_leaves(values) if isinstance(x, _Slot)]


class _Call(NamedTuple):
    op: Any
    arguments: Any  # positional and named, with slots for tensors
    results: list[Any]

    def run(self, values: dict[_Slot, Tensor]) -> None:
        positional, named = tree_map_only(_Slot, values.__getitem__, self.arguments)
        pairs = zip(self.results, tree_leaves(self.op(*positional, **named)), strict=False)
        values.update(pair for pair in pairs if isinstance(pair[0], _Slot))


class _Listener(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[_Call] = []
        self.is_whole = True
        self._slots: dict[int, tuple[_Slot, Tensor]] = {}  # the tensor keeps its id from reuse

    def name(self, values: Any, are_new: bool = False) -> Any:
        def slot_of(tensor: Tensor) -> Any:
            if not is_on_device(tensor):
                return tensor
            self.is_whole &= are_new or id(tensor) in self._slots
            return self._slots.setdefault(id(tensor), (_Slot(len(self._slots)), tensor))[0]

        return tree_map_only(Tensor, slot_of, values)

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == _COLLECTIVES:  # it writes its arguments, so its results are not needed
            self.calls.append(_Call(op, self.name((args, kwargs)), []))
            return op._op_dk(torch._C.DispatchKey.Meta, *args, **kwargs)
        if op.namespace not in _OWN_OPS:
            with self:
                return op._op_dk(torch._C.DispatchKey.PrivateUse1, *args, **kwargs)
        arguments, results = self.name((args, kwargs)), op(*args, **kwargs)
        call = _Call(op, arguments, tree_leaves(self.name(results, are_new=True)))
        if _slots_in(call[1:]):
            self.calls.append(call)
        return results


def listening() -> contextlib.AbstractContextManager[Any]:
    """The function that `take` is given does its work inside this."""
    return _listener.get(contextlib.nullcontext())


class _Stretch:
    """Calls with no collective among them, as one op."""

    def __init__(self, calls: list[_Call], needed_later: set[_Slot]) -> None:
        made: set[_Slot] = set()
        used: set[_Slot] = set()
        for call in calls:
            used.update(set(_slots_in(call.arguments)) - made)
            made.update(set(_slots_in(call.results)) - used)
        self.inputs, self._outputs = sorted(used), sorted(made & needed_later)
        self._last_uses = used - needed_later
        self._calls, self._traced = calls, _C.Traced("stretch", self._run_on)

    def _run_on(self, *tensors: Tensor) -> list[Tensor]:
        values = dict(zip(self.inputs, tensors, strict=True))
        for call in self._calls:
            call.run(values)
        return [values[slot] for slot in self._outputs]

    def run(self, values: dict[_Slot, Tensor]) -> None:
        outputs: list[Any] = self._traced([values[slot] for slot in self.inputs])
        values.update(zip(self._outputs, outputs, strict=True))
        for slot in self._last_uses:  # or it would be an output of the step's program
            del values[slot]


class Transcript:
    def __init__(self, inputs: list[_Slot], calls: list[_Call], outputs: list[_Slot]) -> None:
        self._inputs, self._outputs = inputs, outputs
        self._parts: list[_Call | _Stretch] = []
        needed, end = set(outputs), len(calls)
        collectives = [i for i, call in enumerate(calls) if call.op.namespace == _COLLECTIVES]
        for index in reversed([-1, *collectives]):
            if index + 1 < end:
                self._parts.append(stretch := _Stretch(calls[index + 1 : end], needed))
                needed.update(stretch.inputs)
            if index >= 0:
                self._parts.append(calls[index])
                needed.update(_slots_in(calls[index].arguments))
            end = index
        self._parts.reverse()

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        values = dict(zip(self._inputs, tensors, strict=True))
        for part in self._parts:
            part.run(values)
        return [values[slot] for slot in self._outputs]


class _Finished(Exception):
    """Leaves the trace in which the ops were written down, so that none of them runs."""


def take(
    function: Callable[..., list[Tensor]], tensors: Sequence[Tensor], state_count: int
) -> Transcript | None:
    """The function finds its first `state_count` arguments by itself. Gives None if its ops cannot
    be repeated."""
    transcript = None

    def write_down(*stand_ins: Tensor) -> None:
        nonlocal transcript
        if _core.call("tt_is_tracing"):  # a trace that is refused calls this again, outside
            token = _listener.set(listener := _Listener())
            try:
                inputs = listener.name([*tensors[:state_count], *stand_ins[state_count:]], True)
                outputs = listener.name(function(*stand_ins))
            finally:
                _listener.reset(token)
            transcript = Transcript(inputs, listener.calls, outputs) if listener.is_whole else None
        else:
            transcript = None
        raise _Finished

    with contextlib.suppress(_Finished):
        _C.Traced("transcript", write_down, lent_count=state_count)(tensors)
    return transcript
