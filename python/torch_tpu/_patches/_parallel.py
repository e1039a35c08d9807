"""Patches for programs of several ranks, processes or replicas."""

import functools
import importlib
import multiprocessing.spawn
from typing import Any

import torch


class _ImportOnArrival:
    def __reduce__(self) -> tuple[object, tuple[str]]:
        return importlib.import_module, ("torch_tpu",)


def load_in_spawned_workers() -> None:
    """A worker belongs to a program that has the device, though it may never ask for it itself."""
    describe = multiprocessing.spawn.get_preparation_data

    @functools.wraps(describe)
    def describe_with_device(name: str) -> dict[str, Any]:
        return describe(name) | {"torch_tpu": _ImportOnArrival()}

    multiprocessing.spawn.get_preparation_data = describe_with_device


def scatter_without_cuda() -> None:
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


def unpack_fsdp(module: Any) -> None:
    """FSDP2 has no switch for the layout of its buffers. The reasons are in _fsdp.py."""
    from torch_tpu._patches import _fsdp

    _fsdp.unpack_collectives(module)


def share_the_rings_program(module: Any) -> None:
    """Context parallelism has no hook for a device's own ring. The reasons are in _ring.py."""
    from torch_tpu._patches import _ring

    _ring.replace_the_ring(module)


def explain_a_missing_launcher() -> None:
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


def add_gloo_to_the_default_group() -> None:
    """With no back end named, a group gets only the accelerator's, and DDP then asks for Gloo."""
    config: Any = torch.distributed.distributed_c10d.BackendConfig
    initialize = config.__init__

    @functools.wraps(initialize)
    def choose(self: Any, backend: Any) -> None:
        initialize(self, backend)
        if backend == "undefined" and "tpu" in self.device_backend_map:
            self.device_backend_map = {"cpu": "gloo"} | self.device_backend_map

    config.__init__ = choose
