"""Arranging ranks so that each axis of a mesh follows the links between the chips."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_tpu import _core
from torch_tpu.tpu.distributed import _backend


def topology_aware_mesh(
    mesh_shape: Sequence[int],
    *,
    dcn_mesh_shape: Sequence[int] | None = None,
    allow_split_physical_axes: bool = False,
    contiguous_submeshes: bool = False,
) -> Tensor:
    """The ranks, in this shape, for DeviceMesh. Put the axis that communicates most last.

    Call it on every rank. With `contiguous_submeshes`, or without a TPU, ranks stay in order, so
    each host's are together. In a job of several slices `dcn_mesh_shape` says how many of them
    each axis crosses. By default the first axis of more than one rank crosses them all.
    """
    devices = _backend.rank_devices()
    if math.prod(mesh_shape) != len(devices) or min(mesh_shape, default=0) < 1:
        raise ValueError(f"A mesh of {tuple(mesh_shape)} does not fit {len(devices)} ranks.")
    slices = torch.arange(len(devices), device="cpu").view(devices[-1].slice_index + 1, -1)
    outer = _shape_of_slices(mesh_shape, len(slices), dcn_mesh_shape)
    inner = [size // crossed for size, crossed in zip(mesh_shape, outer, strict=True)]
    if devices[0].coordinates and not contiguous_submeshes:
        for ranks in slices:
            places = [devices[rank].coordinates for rank in ranks.tolist()]
            ranks.copy_(ranks[arrange(places, inner, allow_split_physical_axes).flatten()])
    count = len(inner)
    paired = [axis for first in range(count) for axis in (first, count + first)]
    mesh = slices.view(*outer, *inner).permute(paired).reshape(tuple(mesh_shape))
    _declare_groups(mesh)
    return mesh


def _shape_of_slices(shape: Sequence[int], count: int, given: Sequence[int] | None) -> list[int]:
    """The network between slices is slow, so no inner axis crosses it unless that is asked for."""
    first = next((axis for axis, size in enumerate(shape) if size > 1), 0)
    outer = list(given or (count if axis == first else 1 for axis in range(len(shape))))
    if math.prod(outer) != count or len(outer) != len(shape) or min(outer) < 1:
        raise ValueError(
            f"dcn_mesh_shape is {tuple(outer)}, but needs {len(shape)} sizes whose product is the "
            f"job's number of slices, {count}."
        )
    if any(size % crossed for size, crossed in zip(shape, outer, strict=True)):
        raise ValueError(
            f"A mesh of {tuple(shape)} cannot be divided among slices as {tuple(outer)}. Choose "
            "another shape, or say in dcn_mesh_shape which axes cross the slices."
        )
    return outer


def _declare_groups(mesh: Tensor) -> None:
    """Tells the core the groups along each set of axes, since a rank joins only its own."""
    for count in range(1, mesh.dim()):
        for axes in itertools.combinations(range(mesh.dim()), count):
            groups = mesh.movedim(axes, tuple(range(-count, 0))).flatten(-count).flatten(0, -2)
            _core.add_groups(groups)
            _core.add_groups(groups.sort().values)  # as new_group orders them


def arrange(places: Sequence[Sequence[int]], shape: Sequence[int], may_split: bool) -> Tensor:
    """Gives each axis of the mesh, from the last, whole axes of the slice where it can."""
    sizes = [len(set(axis)) for axis in zip(*places, strict=True)]
    if math.prod(sizes) != len(places):
        raise ValueError(f"The {len(places)} devices do not fill a grid of {tuple(sizes)}.")
    order = sorted(range(len(places)), key=lambda rank: tuple(places[rank]))
    grid = torch.tensor(order, device="cpu").view(sizes)
    axes = _assign(sizes, shape)
    if axes is None:
        # A flat slice of these sizes has few rings to break.
        if not may_split and sum(size > 1 for size in sizes[:3]) == 3:
            raise ValueError(
                f"A mesh of {tuple(shape)} would split the axes of a {tuple(sizes)} slice. Choose "
                "another shape, or pass allow_split_physical_axes=True."
            )
        return grid.reshape(tuple(shape))
    return grid.permute(axes).reshape(tuple(shape))


def _assign(sizes: Sequence[int], shape: Sequence[int]) -> list[int] | None:
    """An order of the slice's axes whose runs multiply to the mesh's. Cores stay last if able."""
    edges = set(itertools.accumulate(shape, lambda product, size: product * size))
    for order in sorted(itertools.permutations(range(len(sizes))), key=lambda axes: axes[::-1])[
        ::-1
    ]:
        products = {math.prod(sizes[axis] for axis in order[:end]) for end in range(len(order) + 1)}
        if edges <= products:
            return list(order)
    return None
