"""Spares a step the model's Python, as a CUDA graph would: a function runs once for each shape of
its argument, and from then on is one op. With collectives, it is one op between each two."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from torch_tpu import _C, _core
from torch_tpu._compile import control_flow
from torchtpu._serving import transcripts

_Result = TypeVar("_Result")


def tensors_of(model: torch.nn.Module) -> list[Tensor]:
    """Parameters, buffers and plain attributes, also in lists and tuples."""
    attributes = [x for module in model.modules() for x in vars(module).values()]
    listed = (x for each in attributes if isinstance(each, list | tuple) for x in each)
    found = (*model.parameters(), *model.buffers(), *attributes, *listed)
    return [x for x in found if transcripts.is_on_device(x)]


def while_loop(
    goes_on: Callable[..., Tensor], body: Callable[..., Sequence[Tensor]], initial: Sequence[Tensor]
) -> Sequence[Tensor]:
    """As torch.while_loop. Under a Replay it turns on the device, and elsewhere on the host."""
    if _core.call("tt_is_tracing"):
        return cast(Sequence[Tensor], control_flow.while_loop(goes_on, body, initial, ()))
    while goes_on(*initial):
        initial = body(*initial)
    return initial


class Replay(Generic[_Result]):
    """The arguments and the result are tensors, in any nesting. `state` is what the function reads
    or writes besides. If it touches another tensor or reads a value, it simply runs each time."""

    python_runs = 0  # of all such functions

    def __init__(self, function: Callable[..., _Result], state: Iterable[Tensor] = ()) -> None:
        self._function = function
        self._state = list({id(tensor): tensor for tensor in state}.values())
        self._traced = _C.Traced("step", self._run_on, lent_count=len(self._state))
        self._transcripts: dict[object, transcripts.Transcript | None] = {}

    def __call__(self, *arguments: Any) -> _Result:
        leaves, self._structure = tree_flatten(arguments)
        self._keys = (
            torch._C._dispatch_tls_local_include_set(),
            torch._C._dispatch_tls_local_exclude_set(),
        )
        tensors = [*self._state, *leaves]
        run: Callable[[list[Tensor]], Any] = self._traced
        if dist.is_initialized() and dist.get_world_size() > 1:
            kind = tuple((x.shape, x.stride(), x.dtype) for x in leaves)
            if kind not in self._transcripts:
                self._transcripts[kind] = transcripts.take(self._run_on, tensors, len(self._state))
            run = self._transcripts[kind] or run
        results = run(tensors)
        return cast(_Result, tree_unflatten(results, self._result_structure))

    def _run_on(self, *tensors: Any) -> list[Tensor]:
        Replay.python_runs += 1
        # A trace turns Python's modes off, and the engines' code may need them.
        with (
            torch._C._ForceDispatchKeyGuard(*self._keys),
            torch._C._EnableTorchFunction(),
            transcripts.listening(),
        ):
            result = self._function(*tree_unflatten(tensors[len(self._state) :], self._structure))
        leaves, self._result_structure = tree_flatten(result)
        return leaves
