"""The "tpu_dist" back end of torch.distributed. See bridge/process_group.cpp."""

import atexit
import contextlib
import dataclasses
import functools
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import HashStore, PrefixStore, Store

from torch_tpu import _C, _core
from torch_tpu._core.header import TtCarrier
from torch_tpu._startup import _launch, _runtime, _settings

_P = ParamSpec("_P")
_R = TypeVar("_R")


@dataclasses.dataclass(frozen=True)
class RankDevice:
    """A rank's device within its slice."""

    id: int
    coordinates: Sequence[int]  # its chip's, then its core's; empty unless it is a TPU
    slice_index: int = 0


class _Report(NamedTuple):
    """What a rank tells the others: what it has chosen, and then what its plugin says."""

    carrier: int
    slice_size: int
    id: int
    coordinates: Sequence[int]
    device_count: int
    slice_index: int | None


_devices: list[RankDevice] = []
_is_rehearsing = False
_rehearsed_slices = 1
_carrier = TtCarrier.HOST


def register() -> None:
    """Host tensors go by Gloo, so that objects and barriers need no programs."""
    for name in ("tpu_dist", "tpu"):
        dist.Backend.register_backend(name, _create, extended_api=True, devices=["tpu", "cpu"])


def _create(options: Any, _backend_options: object) -> object:
    global _carrier
    rank, size, timeout = options.group_rank, options.group_size, options.timeout
    ranks = list(options.global_ranks_in_group) or list(range(size))
    is_default = not options.global_ranks_in_group
    world_rank = ranks[rank]
    world_size = size if is_default else dist.get_world_size()
    if is_default and _C.current_world() is not None:
        raise RuntimeError('Call destroy_process_group() before starting "tpu_dist" again.')
    if not _is_rehearsing:
        _launch.describe_job(world_rank, world_size)
    _runtime.open_device()
    _prepare_process()
    gloo = None if _is_rehearsing else _connect(options.store, rank, size, timeout)
    world = _C.current_world()
    if world is None:
        # Programs can be agreed on only by way of a group that has every rank.
        has_all = ranks == list(range(world_size))
        carrier = _carrier = _choose_carrier() if has_all or _is_rehearsing else TtCarrier.HOST
        _devices[:] = _exchange_devices(options.store, rank, size, carrier) if has_all else []
        ids = [device.id for device in _devices]
        is_watched = carrier in (TtCarrier.DEVICE, TtCarrier.REPLICAS)
        store = options.store.clone() if is_watched else options.store
        world = _C.join_world(gloo, world_rank, world_size, carrier, ids, store)
    return _C.create_process_group(world, gloo, ranks, rank, timeout)


def _connect(store: Store, rank: int, size: int, timeout: timedelta) -> object:
    # A restarted job may find the addresses of the last one in its store.
    attempt = _settings.read("TORCHELASTIC_RESTART_COUNT")
    return dist.ProcessGroupGloo(PrefixStore(f"gloo{attempt}", store), rank, size, timeout)


def _choose_carrier() -> TtCarrier:
    if _is_rehearsing:
        return TtCarrier.NONE
    choice = _settings.collectives()
    if _core.device_info().platform == "tpu":
        return TtCarrier.HOST if choice == "gloo" else TtCarrier.DEVICE
    return TtCarrier.REPLICAS if choice == "stablehlo" else TtCarrier.HOST


def _exchange_devices(store: Store, rank: int, size: int, carrier: TtCarrier) -> list[RankDevice]:
    """Also checks that all ranks chose one carrier, or they would wait for each other in vain."""
    if carrier is TtCarrier.NONE:
        return [RankDevice(index, (), index * _rehearsed_slices // size) for index in range(size)]
    is_tpu = _core.device_info().platform == "tpu"
    place = _core.device_place() if is_tpu else (rank, [], size, None)
    key = f"device{_settings.read('TORCHELASTIC_RESTART_COUNT')}/"
    store.set(f"{key}{rank}", json.dumps([carrier, _launch.slice_size(size), *place]))
    reports = [_Report(*json.loads(store.get(f"{key}{index}"))) for index in range(size)]
    own = reports[rank]
    if others := [index for index, report in enumerate(reports) if report.carrier != carrier]:
        raise RuntimeError(
            f"Rank {rank} and ranks {others} differ in their platform or in TORCH_TPU_COLLECTIVES."
        )
    if others := [index for index, each in enumerate(reports) if each.slice_size != own.slice_size]:
        raise RuntimeError(
            f"Rank {rank} and ranks {others} differ in how many slices the job has. All need the "
            "same MEGASCALE_NUM_SLICES, and slices of one size."
        )
    if carrier is TtCarrier.DEVICE:
        _check_slices(reports)
    return [
        RankDevice(report.id, report.coordinates, index // own.slice_size)
        for index, report in enumerate(reports)
    ]


def _check_slices(reports: list[_Report]) -> None:
    """Every rank raises alike. A wrong launch would otherwise fail at the first collective."""
    advice = (
        "Start one process for each device of the slice, and call init_process_group before the "
        "device's first use unless the launcher sets RANK and WORLD_SIZE."
    )
    owners: dict[int, int] = {}
    for rank, report in enumerate(reports):
        count, index = report.device_count, rank // report.slice_size
        if report.slice_size < len(reports) and report.slice_index != index:
            found = "none" if report.slice_index is None else f"slice {report.slice_index}"
            raise RuntimeError(
                f"Rank {rank} should be in slice {index}, but libtpu puts it in {found}. Check "
                f"MEGASCALE_* and --megascale_port in LIBTPU_INIT_ARGS. {advice}"
            )
        if count != len(reports):
            raise RuntimeError(
                f"The job has {len(reports)} ranks, but libtpu gave rank {rank} a slice of "
                f"{count} device{'s' * (count != 1)}. {advice}"
            )
        if owners.setdefault(report.id, rank) != rank:
            raise RuntimeError(
                f"Ranks {owners[report.id]} and {rank} both have device {report.id}. {advice}"
            )


def compiles_collectives() -> bool:
    return _C.current_world() is not None and _carrier is not TtCarrier.HOST


def rank_devices() -> list[RankDevice]:
    if _C.current_world() is None or not _devices:
        raise RuntimeError(
            "There is no process group. Start the script with torchrun, and call torch.distributed."
            'init_process_group("tpu_dist") first.'
        )
    return _devices


@functools.cache
def _prepare_process() -> torch.library.Library:
    atexit.register(_finish)
    library = torch.library.Library("fsdp", "IMPL")
    library.impl("all_gather_copy_in", _join_shards, "AutogradPrivateUse1")
    return library


def _join_shards(shards: list[Tensor], output: Tensor, *_place: object) -> tuple[Tensor, Tensor]:
    """FSDP2 would copy them to its rank's part of the output, and so give each rank a program of
    its own."""
    return torch.cat([shard.reshape(-1) for shard in shards]).to(output.dtype), output


def _finish() -> None:
    """Peers may still need this rank's last collectives, unless it is ending in an error."""
    if _C.current_world() is not None and not _core.is_forked() and not hasattr(sys, "last_value"):
        _core.check("tt_collectives_flush")
        _C.drain_transfers()


def spmd_safe(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Promises that all ranks run the same ops and read the same values in this function.

    Collectives of several groups, as on a 2-D mesh, can then share one program. Those of one group
    do so without the promise. A broken promise never gives a wrong result, but may time out.
    """

    @functools.wraps(function)
    def promised(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        _promise(1)
        try:
            return function(*args, **kwargs)
        finally:
            _promise(-1)

    return promised


def _promise(change: int) -> None:
    if not torch.compiler.is_compiling():
        _core.call("tt_promise_agreement", change)


def begin_rehearsal(init_process_group: Callable[..., None], world_size: int, rank: int) -> None:
    global _is_rehearsing
    _is_rehearsing = True
    init_process_group("tpu_dist", store=HashStore(), rank=rank, world_size=world_size)


@contextlib.contextmanager
def rehearse(world_size: int, rank: int = 0, *, slices: int = 1) -> Iterator[None]:
    """Makes this process one rank of a job whose other ranks do not exist.

    It records the programs that a TPU would run, for capture() and compile_for(). What comes from
    other ranks has the right shape and a meaningless value. topology_aware_mesh() takes the ranks
    to lie in that many `slices`.
    """
    global _is_rehearsing, _rehearsed_slices
    if slices < 1 or world_size % slices:
        raise ValueError(f"A world of {world_size} does not divide into {slices} slices.")
    if not 0 <= rank < world_size:
        raise ValueError(f"A world of {world_size} has no rank {rank}.")
    if dist.is_initialized():
        raise RuntimeError("A rehearsal starts its own process group, and there is one already.")
    try:
        _rehearsed_slices = slices
        begin_rehearsal(dist.init_process_group, world_size, rank)
        yield
    finally:
        _is_rehearsing, _rehearsed_slices = False, 1
        if dist.is_initialized():
            dist.destroy_process_group()
