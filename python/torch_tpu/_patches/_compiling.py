"""Patches for torch.compile, FlexAttention and Helion."""

import functools
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from torch_tpu._ops import _jax


def route_the_default_compiler() -> None:
    """Plain torch.compile means Inductor, which has no hook for a device to bring its own compiler.

    For "tpu" it would generate Pallas kernels that call Google's package.
    """
    wrapper = torch._TorchCompileInductorWrapper
    inductor: Any = wrapper.__call__

    @functools.wraps(inductor)
    def compile_graph(self: Any, module: Any, inputs: Any, **keywords: Any) -> Any:
        from torch_tpu._compile import backend

        if type(self) is wrapper and backend.uses_device(module):
            return backend.compile_graph(module, inputs)
        return inductor(self, module, inputs, **keywords)

    wrapper.__call__ = compile_graph  # type: ignore[method-assign, assignment]


def trace_grouped_products_of_any_dtype(module: Any) -> None:
    """PyTorch traces _grouped_mm by CUDA's rules, which allow only aligned bfloat16. transformers
    counts on a TPU to take every dtype."""
    by_cudas_rules = module._meta_grouped_mm_common

    @functools.wraps(by_cudas_rules)
    def result_of(left: Any, right: Any, *args: Any, **given: Any) -> Any:
        is_ours = getattr(left, "fake_device", left.device).type == "tpu"
        if not is_ours or args or given["scale_a"] is not None:
            return by_cudas_rules(left, right, *args, **given)
        stack = left if given["offs"] is None else given["offs"]
        groups = stack.shape[:1] if left.dim() == right.dim() else ()
        return left.new_empty(*groups, left.size(-2), right.size(-1))

    module._meta_grouped_mm_common = result_of


def forget_our_absence(module: Any) -> None:
    """Dynamo may have looked for torch.tpu before the device was asked for."""
    for check in vars(module).values():
        if hasattr(check, "cache_clear"):
            check.cache_clear()


def let_flex_attention_in(module: Any) -> None:
    """FlexAttention has a fixed list of devices, and warns that its eager form is not fused."""
    validate = module._validate_device

    def validate_others(query: Any, key: Any, value: Any) -> None:
        if query.device.type != "tpu":
            validate(query, key, value)
        elif not torch.compiler.is_compiling():
            module._WARNINGS_SHOWN.add("flex_attention_performance")

    validate_others.original = validate  # type: ignore[attr-defined]
    module._validate_device = validate_others
    from torch_tpu import _flex

    _flex.register()


def keep_helion_from_probing(module: Any) -> None:
    """Helion asks JAX for its devices as it compiles, and JAX would open the TPU to answer."""
    compile_for_arguments = module.BoundKernel.__init__

    @functools.wraps(compile_for_arguments)
    def bind(self: Any, kernel: Any, arguments: Any, *others: Any, **keywords: Any) -> None:
        if any(getattr(leaf, "is_tpu", False) for leaf in tree_leaves(arguments)):
            _jax.keep_on_cpu()
        compile_for_arguments(self, kernel, arguments, *others, **keywords)

    module.BoundKernel.__init__ = bind


def name_a_chip_for_helion(launcher: Any) -> None:
    """Helion refuses a device whose name is not a TPU's, and the CPU plugin's never is."""

    def describe_chip() -> None:
        launcher._ensure_cpu_tpu_info(_jax.chip_for("tpu").kind)

    launcher._ensure_torch_tpu_cpu_export_info = describe_chip
