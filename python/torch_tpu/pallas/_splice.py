"""A function of arrays, for inputs of known types, as one op in the device's programs."""

import collections
import hashlib
import itertools
import re
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tpu import _C, _core
from torch_tpu._ops import _jax, _splices
from torch_tpu.pallas._forms import ArrayType
from torch_tpu.tpu import devices
from torchtpu_kernels import SYMBOL

_library = torch.library.Library("torchtpu", "FRAGMENT")
_library.define("splice(Tensor[] inputs, Tensor[] like, str symbol, str definitions) -> Tensor[]")

_numbers = itertools.count()
# A captured program may be printed for a TPU after its kernels have gone out of scope.
_recent: collections.deque["Splice"] = collections.deque(maxlen=1024)

by_key: weakref.WeakValueDictionary[str, "Splice"] = weakref.WeakValueDictionary()


class Module(NamedTuple):
    definitions: str  # they define SYMBOL
    results: tuple[ArrayType, ...]
    source: str  # tells apart kernels that differ only in what they ask of a TPU


class KernelError(RuntimeError):
    """A kernel could not be traced or lowered. The cause is chained."""


class Splice:
    """Traces the function, which returns a list of arrays. Gradients and chips trace it again."""

    def __init__(self, name: str, function: Callable[..., Any], inputs: Sequence[ArrayType]):
        self.name, self.inputs = name, tuple(inputs)
        self.key = f"{name}#{next(_numbers)}"
        self._function = function
        self._pullbacks: dict[tuple[tuple[int, ...], ...], Splice] = {}
        self._platform = devices.platform()
        self._modules: dict[object, Module] = {}
        module = self._module_for(self._platform)
        self.results: tuple[ArrayType, ...] = module.results
        digest = hashlib.sha256((module.definitions + module.source).encode()).hexdigest()
        self._symbol = f"kernel_{re.sub('[^0-9A-Za-z]', '_', name)}_{digest[:16]}"
        self._ops: dict[tuple[tuple[int, int], ...], Any] = {}
        by_key[self.key] = self
        # Twins print alike, so the first speaks for all, and lives as long as any.
        self._spokesman = _splices.sources.setdefault(self._symbol, self)
        _recent.append(self)

    def _module_for(self, target: str) -> Module:
        place = target if target in ("cpu", "cuda") else _jax.chip_for(target)
        if place not in self._modules:
            self._modules[place] = self._lower(target)
        return self._modules[place]

    def _lower(self, target: str) -> Module:
        _jax.require(self.name)
        from torch_tpu.pallas import _lowering

        try:
            module = _lowering.lower(self._function, self.inputs, target)
            if not module.results:
                raise TypeError("it returns no array")
            if module.results != getattr(self, "results", module.results):
                raise TypeError(f"its results are {module.results}, and not {self.results}")
        except Exception as error:
            inputs = ", ".join(f"{each.dtype}{list(each.shape)}" for each in self.inputs)
            place = "" if target == self._platform else f" on {target}"
            raise KernelError(
                f"The kernel '{self.name}' cannot be lowered for ({inputs}){place}: "
                f"{type(error).__name__}: {error}"
            ) from error
        return module

    def definitions_for(self, target: str) -> str:
        return self._module_for(target).definitions.replace(SYMBOL, self._symbol)

    def pullback(self, wanted: tuple[int, ...], given: tuple[int, ...]) -> "Splice":
        """Takes the inputs and the `given` results' gradients, and gives the `wanted` inputs'."""
        from torch_tpu.pallas import _lowering

        if (wanted, given) not in self._pullbacks:
            function = _lowering.pullback(self._function, len(self.inputs), wanted, given)
            inputs = (*self.inputs, *(self.results[position] for position in given))
            try:
                self._pullbacks[wanted, given] = Splice(f"{self.name}_backward", function, inputs)
            except KernelError as error:
                raise KernelError(
                    f"JAX cannot differentiate the kernel '{self.name}'. Give it a jax.custom_vjp, "
                    f"or call its register_autograd. {error}"
                ) from error.__cause__
        return self._pullbacks[wanted, given]

    def run(self, inputs: Sequence[Tensor], donated: Sequence[int] = ()) -> list[Tensor]:
        """Each donated input that can take a result is overwritten with it."""
        heirs = self._find_heirs(inputs, donated) if donated else ()
        if heirs not in self._ops:
            self._ops[heirs] = _C.Traced(self.name, self._recorder(dict(heirs)))
        # A trace bakes offsets in, while a copy takes its offset at run time and costs nothing.
        results: list[Tensor] = self._ops[heirs](
            [tensor.clone() if tensor.storage_offset() else tensor for tensor in inputs]
        )
        for result, source in heirs:
            torch.autograd.graph.increment_version(inputs[source])
            results[result] = results[result].clone()  # shares the value, and launches nothing
        return results

    def _recorder(self, heirs: Mapping[int, int]) -> Callable[..., list[Tensor]]:
        """Python's collector cannot see into the op, so this must not refer to `self`."""
        symbol, types = self._symbol, self.results
        text = _splices.section(symbol, self.definitions_for(self._platform))

        def record(*inputs: Tensor) -> list[Tensor]:
            like = [torch.empty(each.shape, dtype=each.dtype, device="tpu") for each in types]
            results: list[Tensor] = torch.ops.torchtpu.splice(inputs, like, symbol, text)
            for result, source in heirs.items():
                results[result] = inputs[source].copy_(results[result])
            return results

        return record

    def _find_heirs(
        self, inputs: Sequence[Tensor], donated: Sequence[int]
    ) -> tuple[tuple[int, int], ...]:
        """Pairs of a result and an input. Autograd and compiled graphs may need the old values."""
        if any(tensor.requires_grad for tensor in inputs) or _core.call("tt_is_tracing"):
            return ()
        heirs: dict[int, int] = {}
        for source in donated:
            tensor = inputs[source]
            is_whole = tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()
            is_taken = any(
                inputs[other].data_ptr() == tensor.data_ptr() for other in heirs.values()
            )
            fitting = (
                result
                for result, each in enumerate(self.results)
                if result not in heirs and (each.shape, each.dtype) == (tensor.shape, tensor.dtype)
            )
            if is_whole and not is_taken and (result := next(fitting, None)) is not None:
                heirs[result] = source
        return tuple(heirs.items())
