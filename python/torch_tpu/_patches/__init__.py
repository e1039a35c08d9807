"""Each patch of PyTorch, with its reason. tests/pytorch/test_patches.py says when one can go.

Those that only wait for the device to be asked for, and are then undone, are in _standby.py.
"""

from torch_tpu._patches import (
    _backward,
    _compiling,
    _exchange,
    _jagged,
    _late_errors,
    _losses,
    _offload,
    _optimizers,
    _parallel,
)
from torch_tpu._startup._imports import after_import


def apply() -> None:
    """When the device is registered."""
    _backward.watch_passes()
    _compiling.route_the_default_compiler()
    _exchange.name_the_device_for_dlpack()
    _losses.sum_chunked_losses_in_float32()
    _offload.save_without_waiting()
    _optimizers.make_adam_one_op()
    _optimizers.start_momentum_at_zero()
    _parallel.explain_a_missing_launcher()
    _parallel.add_gloo_to_the_default_group()
    _parallel.scatter_without_cuda()
    _parallel.load_in_spawned_workers()
    after_import("torch.distributed.fsdp._fully_shard._fsdp_param_group", _parallel.unpack_fsdp)
    after_import("torch.distributed.fsdp._fully_shard._fsdp_param_group", _offload.overlap_fsdp)
    after_import(
        "torch.distributed.tensor.experimental._context_parallel._attention",
        _parallel.share_the_rings_program,
    )
    after_import("torch.multiprocessing", _exchange.send_copies_to_other_processes)
    after_import("torch.nested._internal.ops", _jagged.attend_with_padding)
    after_import("torch._meta_registrations", _compiling.trace_grouped_products_of_any_dtype)
    after_import("torch.utils._pallas", _compiling.forget_our_absence)
    after_import("torch.nn.attention.flex_attention", _compiling.let_flex_attention_in)
    after_import("helion.runtime.kernel", _compiling.keep_helion_from_probing)
    after_import("helion.runtime.pallas.launcher", _compiling.name_a_chip_for_helion)


def apply_once_open() -> None:
    """These would slow a program that never uses the device."""
    _optimizers.watch_steps()
    _optimizers.launch_after_zero_grad()
    _late_errors.watch()
