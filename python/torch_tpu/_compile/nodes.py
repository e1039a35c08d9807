"""What the nodes of an ATen graph hold, and where each of them runs."""

import enum
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx import Graph, Node
from torch.multiprocessing.reductions import StorageWeakRef
from torch.types import py_sym_types
from torch.utils._pytree import tree_leaves

from torch_tpu._ops import _splices

# Any other op may do what it likes, so it runs at every call, as it does in eager mode.
_TRACEABLE_NAMESPACES = ("aten", "prims", "torchtpu")
# The core's limit on host data inside a trace.
_MAX_CONSTANT_BYTES = 1 << 20
# Where their sizes vary, these need a program for each. Outside a segment, the core can split them
# from the rest.
_UNBOUNDABLE = (
    "_fft_",
    "upsample_",
    "_upsample_",
    "_adaptive_",
    "adaptive_",
    "_ctc_",
    "_linalg_",
    "linalg_cholesky",
    "linalg_solve",
)
_PLAIN_TYPES = (Tensor, int, float, type(None), *py_sym_types)


class Place(enum.Enum):
    INPUT = enum.auto()
    CONSTANT = enum.auto()  # host work that follows from sizes alone: copied to where it is used
    BEFORE = enum.auto()  # host work on host inputs
    TRACED = enum.auto()
    BETWEEN = enum.auto()  # runs at every call, between two traced segments
    AFTER = enum.auto()  # a write to a host input


def value_of(node: Node) -> Any:
    """The fake tensor, number or list that stands for the node's result."""
    return node.meta.get("val")


def tensors_in(value: object) -> Iterator[Tensor]:
    return (leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor))


def holds_device(value: object) -> bool:
    return any(tensor.device.type == "tpu" for tensor in tensors_in(value))


def is_host_tensor(value: object) -> bool:
    return isinstance(value, Tensor) and value.device.type != "tpu"


def storages_of(node: Node) -> set[StorageWeakRef]:
    strided = (x for x in tensors_in(value_of(node)) if x.layout == torch.strided)
    return {StorageWeakRef(tensor.untyped_storage()) for tensor in strided}


def is_random(node: Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def is_write(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target._schema.is_mutable


def assign_places(graph: Graph) -> dict[Node, Place]:
    """The place of every node but the output, in the graph's order."""
    places: dict[Node, Place] = {}
    has_written = False
    for node in graph.nodes:
        if node.op == "output":
            break
        place = _place_of(node, places)
        places[node] = Place.BETWEEN if place is Place.BEFORE and has_written else place
        has_written |= is_write(node)
    return places


def _place_of(node: Node, places: dict[Node, Place]) -> Place:
    if node.op == "placeholder":
        return Place.INPUT
    if node.op == "get_attr":
        constant = operator.attrgetter(str(node.target))(node.graph.owning_module)
        is_data = isinstance(constant, Tensor) and (holds_device(constant) or _is_large(constant))
        return Place.INPUT if is_data else Place.CONSTANT
    sources = node.all_input_nodes
    if node.target is operator.getitem and places[sources[0]] is not Place.INPUT:
        return places[sources[0]]
    if _is_opaque(node) or _is_obstacle_to_bounds(node):
        return Place.BETWEEN
    if any(holds_device(value_of(each)) for each in (node, *sources)):
        return Place.TRACED if _stays_on_device(node, places) else Place.BETWEEN
    return _place_of_host_work(node, places)


def _is_opaque(node: Node) -> bool:
    if isinstance(node.target, OpOverload) and node.target not in _splices.kernel_ops:
        has_generator = node.kwargs.get("generator") is not None
        return node.target.namespace not in _TRACEABLE_NAMESPACES or has_generator
    return isinstance(node.target, HigherOrderOperator)


def _is_obstacle_to_bounds(node: Node) -> bool:
    if not getattr(node.target, "__name__", "").startswith(_UNBOUNDABLE):
        return False
    tensors = tensors_in([value_of(each) for each in (node, *node.all_input_nodes)])
    return any(isinstance(size, torch.SymInt) for tensor in tensors for size in tensor.shape[1:])


def _stays_on_device(node: Node, places: dict[Node, Place]) -> bool:
    """Whether the node reads nothing back, and takes only numbers and constants from the host."""
    if node.meta.get("unbacked_bindings") or is_host_tensor(value_of(node)):
        return False
    values = (
        value_of(source)
        for source in node.all_input_nodes
        if places[source] not in (Place.CONSTANT, Place.TRACED)
    )
    return all(
        value.is_cpu and value.dim() == 0
        if is_host_tensor(value)
        else isinstance(value, _PLAIN_TYPES)
        for value in values
    )


def _place_of_host_work(node: Node, places: dict[Node, Place]) -> Place:
    sources = node.all_input_nodes
    source_places = {places[source] for source in sources}
    if is_write(node):
        is_last_use = all(user.op == "output" for user in node.users)
        is_update = node.target is torch.ops.aten.copy_.default and is_last_use
        return Place.AFTER if is_update else Place.BETWEEN
    if is_random(node):
        return Place.BETWEEN
    if not source_places <= {Place.INPUT, Place.CONSTANT, Place.BEFORE}:
        # Arithmetic on the sizes of device tensors need not end a segment.
        has_tensors = any(list(tensors_in(value_of(each))) for each in (node, *sources))
        is_traced = Place.TRACED in source_places and not has_tensors
        return Place.TRACED if is_traced else Place.BETWEEN
    is_constant = all(
        places[source] is Place.CONSTANT or isinstance(value_of(source), torch.SymInt)
        for source in sources
    )
    is_small = not any(map(_is_large, tensors_in(value_of(node))))
    return Place.CONSTANT if is_constant and is_small and not node.is_impure() else Place.BEFORE


def _is_large(tensor: Tensor) -> bool:
    size = tensor.numel() * tensor.element_size()
    return isinstance(size, int) and size > _MAX_CONSTANT_BYTES
