"""JAX functions and Pallas kernels as ops on "tpu" tensors. See docs/kernels.md.

Importing this keeps JAX on its CPU platform: it only writes the kernels, and never runs them.
"""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from torch_tpu._ops import _jax
from torch_tpu.pallas import _custom_op
from torch_tpu.pallas._kernel import Kernel
from torch_tpu.pallas._splice import KernelError

__all__ = ["Kernel", "KernelError", "custom_jax_kernel", "get_pallas_mesh", "jax_op"]

_jax.keep_on_cpu()


def custom_jax_kernel(
    jax_fn: Callable[..., Any] | None = None,
    name: str | None = None,
    static_argnums: int | Iterable[int] | None = (),
    donate_argnums: int | Iterable[int] | None = None,
    input_output_aliases: Mapping[int, int] | None = None,
    mesh: Any = None,
    input_partition_specs: Any = None,
    output_partition_specs: Any = None,
    *,
    static_argnames: str | Iterable[str] | None = (),
    warn_deprecated: bool = True,
) -> Any:
    """Makes a Kernel of a JAX function. A decorator, with or without arguments.

    Tensors and numbers become arrays, unless the numbers are static. Any other argument is static.
    A donated tensor may be overwritten. An alias {argument: result} always writes that result to
    that argument. Nothing here is deprecated, so `warn_deprecated` has nothing to silence.
    """

    def decorate(function: Callable[..., Any]) -> Kernel:
        label = name or _name_of(function)
        _check(label, function, mesh)
        static = (*_listed(static_argnums), *_listed(static_argnames))
        donated = _listed(donate_argnums)
        return Kernel(function, label, static, donated, input_output_aliases)

    return decorate if jax_fn is None else decorate(jax_fn)


def jax_op(
    name: str,
    fn: Callable[..., Any] | None = None,
    /,
    *,
    donate_argnums: int | Iterable[int] | None = None,
    mesh: Any = None,
    input_partition_specs: Any = None,
    output_partition_specs: Any = None,
) -> Any:
    """Registers a JAX function as the op "namespace::name", and returns its CustomOpDef.

    The schema follows the annotations, and every argument but an array is static.
    """
    if not isinstance(name, str) or not all(map(str.isidentifier, name.partition("::")[::2])):
        raise ValueError(f'jax_op takes a name such as "my_library::my_op" first, not {name!r}.')

    def decorate(function: Callable[..., Any]) -> Any:
        _check(name, function, mesh)
        return _custom_op.define(name, function, _listed(donate_argnums))

    return decorate if fn is None else decorate(fn)


def get_pallas_mesh(
    axis_names: str | Sequence[str],
    mesh_shape: Sequence[int] | None = None,
    process_group: Any = None,
) -> Any:
    """A jax.sharding.Mesh for a kernel's shard_map. It can hold only this process's device."""
    names = _listed(axis_names)
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    ranks = torch.distributed.get_world_size(process_group) if is_distributed else 1
    _require_one_device("get_pallas_mesh", math.prod(mesh_shape) if mesh_shape else ranks)
    _jax.require("get_pallas_mesh")
    import jax
    import numpy as np

    return jax.sharding.Mesh(np.array(jax.devices("cpu")[:1]).reshape([1] * len(names)), names)


def _check(name: str, function: object, mesh: Any) -> None:
    if not callable(function):
        raise TypeError(f"The kernel '{name}' should be a function, not {function!r}.")
    _jax.require(name)
    if mesh is not None:  # on one device, every partition spec means the whole array
        _require_one_device(f"The kernel '{name}'", mesh.size)


def _require_one_device(subject: str, count: int) -> None:
    if count != 1:
        raise NotImplementedError(
            f"{subject} is asked to span {count} devices, but a kernel runs on one. Give it this "
            "rank's shard, and use torch.distributed between kernels."
        )


def _name_of(function: object) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__name__", type(function).__name__)


def _listed(places: int | str | Iterable[int | str] | None) -> tuple[Any, ...]:
    return (places,) if isinstance(places, (int, str)) else tuple(places or ())
