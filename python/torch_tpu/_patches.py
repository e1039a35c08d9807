"""Each patch of PyTorch, with its reason. tests/pytorch/test_patches.py says when one can go."""

import functools
import importlib
import multiprocessing.spawn
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from torch_tpu import _core, _jax, _versions
from torch_tpu._imports import after_import


def apply() -> None:
    _route_the_default_compiler()
    _make_adam_one_op()
    _start_momentum_at_zero()
    _explain_a_missing_launcher()
    _add_gloo_to_the_default_group()
    _sum_chunked_losses_in_float32()
    _scatter_without_cuda()
    _load_in_spawned_workers()
    _keep_backward_on_its_thread()
    after_import("torch.utils._pallas", _forget_our_absence)
    after_import("torch.nn.attention.flex_attention", _let_flex_attention_in)
    after_import("torch.distributed.fsdp._fully_shard._fsdp_param_group", _unpack_fsdp)
    after_import("helion.runtime.kernel", _keep_helion_from_probing)
    after_import("helion.runtime.pallas.launcher", _name_a_chip_for_helion)


def _route_the_default_compiler() -> None:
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


def _make_adam_one_op() -> None:
    """Adam's default form spends longer in Python than a small model's whole step takes to run.

    A device cannot make the fused form the default, which would also move the step counts.
    """
    from torch_tpu import _adam  # it needs the bridge, which is loaded by now

    module: Any = importlib.import_module("torch.optim.adam")
    foreach = module._multi_tensor_adam

    @functools.wraps(foreach)
    def update(*tensors: Any, **settings: Any) -> None:
        if torch.compiler.is_compiling() or not _adam.try_step(*tensors, **settings):
            foreach(*tensors, **settings)

    module._multi_tensor_adam = update


def _start_momentum_at_zero() -> None:
    """SGD's first step copies each gradient, so a model's whole step would be compiled twice.

    With no dampening, an ordinary step from zeros gives the same.
    """
    module: Any = importlib.import_module("torch.optim.sgd")
    update = module.sgd

    @functools.wraps(update)
    def sgd(
        params: Any, d_p_list: Any, momentum_buffer_list: Any, *others: Any, **settings: Any
    ) -> None:
        is_plain = not torch.compiler.is_compiling() and not torch.is_grad_enabled()
        if (
            is_plain
            and settings.get("momentum")
            and not settings.get("dampening")
            and all(buffer is None for buffer in momentum_buffer_list)
            and all(grad.is_tpu and not grad.is_sparse for grad in d_p_list)
        ):
            momentum_buffer_list[:] = map(torch.zeros_like, d_p_list)
        update(params, d_p_list, momentum_buffer_list, *others, **settings)

    module.sgd = sgd


def _sum_chunked_losses_in_float32() -> None:
    """linear_cross_entropy picks its precision by the device's name, and knows only CPU and CUDA.

    On any other it would take the softmax of half-precision logits in half precision.
    """
    if not _versions.HAS_CHUNKED_LOSSES:
        return
    options: Any = torch.nn.LinearCrossEntropyOptions
    adjust = options._adjust

    @functools.wraps(adjust)
    def adjust_as_on_cpu(
        self: Any,
        num_batches: int,
        in_features: int,
        num_classes: int,
        dtype: Any,
        device: Any = None,
        *others: Any,
        **keywords: Any,
    ) -> Any:
        if device is not None and device.type == "tpu":
            device = torch.device("cpu")
        return adjust(
            self, num_batches, in_features, num_classes, dtype, device, *others, **keywords
        )

    options._adjust = adjust_as_on_cpu


def _scatter_without_cuda() -> None:
    """DataParallel takes any accelerator, but moves its inputs with CUDA's own functions."""
    comm: Any = importlib.import_module("torch.nn.parallel.comm")
    scatter, gather = comm.scatter, comm.gather

    def as_real(tensor: torch.Tensor) -> torch.Tensor:
        return torch.view_as_real(tensor) if tensor.is_complex() else tensor

    @functools.wraps(scatter)
    def scatter_to_one(tensor: Any, devices: Any = None, *others: Any, **keywords: Any) -> Any:
        is_ours = tensor.is_tpu or (tensor.is_cpu and not torch.cuda.is_available())
        if not is_ours or len(devices or ()) != 1:
            return scatter(tensor, devices, *others, **keywords)
        return (as_real(tensor).to("tpu"),)

    @functools.wraps(gather)
    def gather_ours(tensors: Any, dim: int = 0, destination: Any = None, *, out: Any = None) -> Any:
        if out is not None or not all(tensor.is_tpu for tensor in tensors):
            return gather(tensors, dim, destination, out=out)
        is_for_host = destination in (-1, "cpu", torch.device("cpu"))
        return torch.cat([*map(as_real, tensors)], dim).to("cpu" if is_for_host else "tpu")

    comm.scatter, comm.gather = scatter_to_one, gather_ours


class _ImportOnArrival:
    def __reduce__(self) -> tuple[object, tuple[str]]:
        return importlib.import_module, ("torch_tpu",)


def _load_in_spawned_workers() -> None:
    """A worker belongs to a program that has the device, though it may never ask for it itself."""
    describe = multiprocessing.spawn.get_preparation_data

    @functools.wraps(describe)
    def describe_with_device(name: str) -> dict[str, Any]:
        return describe(name) | {"torch_tpu": _ImportOnArrival()}

    multiprocessing.spawn.get_preparation_data = describe_with_device


def _keep_backward_on_its_thread() -> None:
    """Autograd starts its devices' threads at the first backward pass, perhaps before we came.

    The bridge has a thread do without them once it has run an op. This covers any other thread.
    """
    run = getattr(torch.autograd, "_engine_run_backward", None)
    if run is None:
        return

    @functools.wraps(run)
    def run_here(*arguments: Any, **keywords: Any) -> Any:
        if not torch.autograd.is_multithreading_enabled() or not _core.call("tt_is_open"):
            return run(*arguments, **keywords)
        with torch.autograd.set_multithreading_enabled(False):
            return run(*arguments, **keywords)

    vars(torch.autograd).update(_engine_run_backward=run_here)


def _forget_our_absence(module: Any) -> None:
    """Dynamo may have looked for torch.tpu before the device was asked for."""
    for check in vars(module).values():
        if hasattr(check, "cache_clear"):
            check.cache_clear()


def _let_flex_attention_in(module: Any) -> None:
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


def _unpack_fsdp(module: Any) -> None:
    """FSDP2 has no switch for the layout of its buffers. The reasons are in _fsdp.py."""
    from torch_tpu.tpu.distributed import _fsdp

    _fsdp.unpack_collectives(module)


def _keep_helion_from_probing(module: Any) -> None:
    """Helion asks JAX for its devices as it compiles, and JAX would open the TPU to answer."""
    compile_for_arguments = module.BoundKernel.__init__

    @functools.wraps(compile_for_arguments)
    def bind(self: Any, kernel: Any, arguments: Any, *others: Any, **keywords: Any) -> None:
        if any(getattr(leaf, "is_tpu", False) for leaf in tree_leaves(arguments)):
            _jax.keep_on_cpu()
        compile_for_arguments(self, kernel, arguments, *others, **keywords)

    module.BoundKernel.__init__ = bind


def _name_a_chip_for_helion(launcher: Any) -> None:
    """Helion refuses a device whose name is not a TPU's, and the CPU plugin's never is."""

    def describe_chip() -> None:
        launcher._ensure_cpu_tpu_info(_jax.chip_for("tpu").kind)

    launcher._ensure_torch_tpu_cpu_export_info = describe_chip


def _explain_a_missing_launcher() -> None:
    """Lacking a process group, FSDP2 and DeviceMesh start one, and say only that RANK is unset."""
    handlers: Any = importlib.import_module("torch.distributed.rendezvous")._rendezvous_handlers
    from_environment = handlers["env"]

    @functools.wraps(from_environment)
    def meet(*arguments: Any, **keywords: Any) -> Any:
        try:
            yield from from_environment(*arguments, **keywords)
        except ValueError as error:
            if "expected, but not set" not in str(error):
                raise
            raise ValueError(
                f"{error}. Start the script with `torchrun --nproc-per-node N`, and for the "
                '"tpu" device call torch.distributed.init_process_group("tpu_dist") in it.'
            ) from None

    handlers["env"] = meet


def _add_gloo_to_the_default_group() -> None:
    """With no back end named, a group gets only the accelerator's, and DDP then asks for Gloo."""
    config: Any = torch.distributed.distributed_c10d.BackendConfig
    initialize = config.__init__

    @functools.wraps(initialize)
    def choose(self: Any, backend: Any) -> None:
        initialize(self, backend)
        if backend == "undefined" and "tpu" in self.device_backend_map:
            self.device_backend_map = {"cpu": "gloo"} | self.device_backend_map

    config.__init__ = choose
