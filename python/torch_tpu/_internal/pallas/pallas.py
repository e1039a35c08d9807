"""The lower layer of Google's kernel interface, which Helion builds on."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tpu._internal.pallas import tpu_torch_pallas
from torch_tpu._ops import _jax
from torch_tpu.pallas import _forms, custom_jax_kernel, get_pallas_mesh, jax_op
from torch_tpu.pallas._kernel import run

__all__ = [
    "JaxCallable",
    "custom_jax_kernel",
    "get_default_pallas_mesh",
    "get_pallas_mesh",
    "jax_op",
    "jax_placeholder",
    "jax_placeholders",
    "torch_placeholder",
    "tpu_torch_pallas",
]


class _ResultTree:
    def __init__(self, form: _forms.Form) -> None:
        self._form = form

    def unflatten(self, tensors: Iterable[Tensor]) -> Any:
        return _forms.put_together(self._form, iter(tensors))


class JaxCallable:
    """A kernel without gradients. After a call, its tables tell how to repeat that call through
    tpu_torch_pallas.call_custom_kernel."""

    def __init__(
        self,
        name: str,
        jit_fn: Callable[..., Any],
        trace_key: str,
        mesh: Any = None,
        input_partition_specs: Any = None,
        output_partition_specs: Any = None,
        static_argnums: Sequence[int] = (),
        donate_argnums: Sequence[int] | None = None,
        input_output_aliases: Mapping[int, int] | None = None,
        static_argnames: Sequence[str] = (),
    ) -> None:
        self.name, self.trace_key, self.mesh = name, trace_key, mesh
        self.static_argnums = tuple(static_argnums)
        self.donate_argnums = list(donate_argnums or ())
        self.input_output_aliases = dict(input_output_aliases or {})
        self.output_shapes: dict[object, tuple[list[Tensor], _ResultTree]] = {}
        self.kernel_key_to_mlir_fingerprint: dict[object, str] = {}
        self._splices: dict[object, object] = {}  # keeps the fingerprints good
        self._kernel = custom_jax_kernel(
            jit_fn, name, static_argnums, donate_argnums, mesh=mesh, static_argnames=static_argnames
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tensors, form, types, donated = self._kernel.prepare(args, kwargs)
        splice, results_form = self._kernel.variant(form, types)
        key = _get_kernel_invocation_key(self.trace_key, args, kwargs, self.static_argnums)
        if key not in self._splices:
            shapes = [torch.empty(t.shape, dtype=t.dtype, device="meta") for t in splice.results]
            self.output_shapes[key] = shapes, _ResultTree(results_form)
            self.kernel_key_to_mlir_fingerprint[key] = splice.key
            self._splices[key] = splice
        with torch.no_grad():
            results = run(splice, tensors, donated)
            for source, result in self.input_output_aliases.items():
                args[source].copy_(results[result])
        return _forms.put_together(results_form, iter(results))


def _get_kernel_invocation_key(
    trace_key: str,
    input_args: Sequence[Any],
    input_kwargs: Mapping[str, Any],
    static_argnums: Sequence[int] = (),
) -> object:
    tensors: list[Tensor] = []
    form = _forms.take_apart((tuple(input_args), dict(input_kwargs)), torch.is_tensor, tensors)
    return trace_key, form, tuple((tensor.shape, tensor.dtype) for tensor in tensors)


def jax_placeholder(tensor: Any, mesh: Any = None, partition_spec: Any = None) -> Any:
    """A mesh has one device, so a tensor is the whole array."""
    if not isinstance(tensor, Tensor):
        return tensor
    _jax.require("jax_placeholder")
    from torch_tpu.pallas import _lowering

    return _lowering.placeholder(_forms.ArrayType(tuple(tensor.shape), tensor.dtype))


def jax_placeholders(
    tensors: Iterable[Any], mesh: Any = None, partition_specs: Any = None
) -> list[Any]:
    return [jax_placeholder(tensor) for tensor in tensors]


def torch_placeholder(
    array: Any, mesh: Any = None, partition_spec: Any = None, device: str = "tpu"
) -> Tensor:
    from torch_tpu.pallas import _lowering

    found = _lowering.type_of(array)
    return torch.empty(found.shape, dtype=found.dtype, device=device)


def get_default_pallas_mesh(process_group: Any = None) -> Any:
    return get_pallas_mesh("rank", process_group=process_group)
