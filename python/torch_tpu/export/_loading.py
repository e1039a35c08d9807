"""Runs an exported file through the C interface."""

import ctypes
import os
import weakref
from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from torch_tpu import _core
from torch_tpu._startup import _runtime
from torch_tpu.export._model import DTYPE_NAMES, TensorType, row_major


class LoadedModel:
    """What load() gives. Its weights are on the device, and its program is compiled."""

    def __init__(self, handle: int) -> None:
        self._handle = handle
        weakref.finalize(self, _core.call, "tt_model_release", handle).atexit = False
        info = _core.call("tt_model_info", handle).contents
        self.inputs = _types(info.inputs[: info.input_count])
        self.outputs = _types(info.outputs[: info.output_count])

    def __reduce__(self) -> NoReturn:
        raise TypeError("A LoadedModel cannot be copied or pickled. Load its file again instead.")

    def __call__(self, *args: torch.Tensor, **kwargs: torch.Tensor) -> Any:
        """Takes the inputs by position or by name. Gives one tensor, or a tuple of several.

        The results are on the first input's device, and autograd does not see them.
        """
        given = self._bind(args, kwargs)
        inputs = [row_major(tensor) for tensor in given]
        outputs = [torch.empty(shape, dtype=t, device="cpu") for _, t, shape in self.outputs]
        _core.check("tt_model_run", self._handle, _addresses(inputs), _addresses(outputs))
        results = tuple(output.to(given[0].device) if given else output for output in outputs)
        return results[0] if len(results) == 1 else results

    def _bind(self, args: Sequence[object], kwargs: dict[str, Any]) -> list[torch.Tensor]:
        names = [wanted.name for wanted in self.inputs]
        if len(args) > len(names) or set(kwargs) != set(names[len(args) :]):
            raise TypeError(
                f"The model takes the tensors {names}, but was given {len(args)} by position "
                f"and {list(kwargs)} by name."
            )
        given = [*args, *(kwargs[name] for name in names[len(args) :])]
        return list(map(_checked, given, self.inputs))


def load(path: str | os.PathLike[str]) -> LoadedModel:
    """Loads what ExportedModel.save wrote. A truncated, altered or newer file is a ValueError."""
    with open(os.fspath(path), "rb"):  # gives Python's own errors, such as FileNotFoundError
        _runtime.open_device()
    handle = ctypes.c_void_p()
    _core.check("tt_model_load", os.fsencode(path), ctypes.byref(handle))
    return LoadedModel(handle.value or 0)


def _types(tensors: Sequence[Any]) -> tuple[TensorType, ...]:
    dtypes = list(DTYPE_NAMES)
    return tuple(
        TensorType(t.name.decode(errors="replace"), dtypes[t.dtype - 1], tuple(t.sizes[: t.rank]))
        for t in tensors
    )


def _checked(tensor: object, wanted: TensorType) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"The input {wanted.name} must be a tensor, not {type(tensor).__name__}.")
    if (tensor.dtype, tensor.shape) != (wanted.dtype, wanted.shape):
        raise ValueError(
            f"The input {wanted.name} was exported as {wanted.dtype} {list(wanted.shape)}, "
            f"but is {tensor.dtype} {list(tensor.shape)}."
        )
    return tensor


def _addresses(tensors: Sequence[torch.Tensor]) -> ctypes.Array[ctypes.c_void_p]:
    return (ctypes.c_void_p * len(tensors))(*(tensor.data_ptr() for tensor in tensors))
