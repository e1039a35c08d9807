"""Parts the forward from the backward graph, and makes activation checkpointing save memory."""

import operator
from collections import defaultdict
from typing import Any

import torch
from torch._functorch import partitioners
from torch.fx import Graph, GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from torch_tpu._compile import nodes


def partition(joint: GraphModule, inputs: Any, **options: Any) -> tuple[GraphModule, GraphModule]:
    """Saves what eager autograd saves, unless the graph has checkpointed regions."""
    if not partitioners.has_recomputable_ops(joint):
        return partitioners.default_partition(joint, inputs, **options)
    _save_random_results(joint.graph)
    forward, backward = partitioners.min_cut_rematerialization_partition(joint, inputs, **options)
    gradients = _find_gradients(backward.graph)
    for region in _find_regions(backward.graph, gradients):
        _fence(backward.graph, region, gradients)
    backward.recompile()
    return forward, backward


def _save_random_results(graph: Graph) -> None:
    for node in graph.nodes:
        if nodes.is_random(node) and partitioners.must_recompute(node):
            items = [user for user in node.users if user.target is operator.getitem]
            for saved in (node, *items):
                saved.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def _find_gradients(graph: Graph) -> set[Node]:
    gradients: set[Node] = set()
    for node in graph.nodes:
        is_tangent = node.op == "placeholder" and node.name.startswith("tangents")
        if is_tangent or not gradients.isdisjoint(node.all_input_nodes):
            gradients.add(node)
    return gradients


def _find_regions(graph: Graph, gradients: set[Node]) -> list[list[Node]]:
    regions: dict[object, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        is_recomputed = node.op == "call_function" and partitioners.must_recompute(node)
        if is_recomputed and node not in gradients:
            regions[node.meta.get("ac_graph_id")].append(node)
    return list(regions.values())


def _fence(graph: Graph, region: list[Node], gradients: set[Node]) -> None:
    """Passes the region's inputs through one barrier with the gradients that are live at its start.

    The recomputation then cannot be merged with the forward pass, nor start before its turn.
    """
    start = region[0]
    members = set(region)
    readers: dict[Node, list[Node]] = {}
    for node in graph.nodes:
        if node is start:
            break
        value = nodes.value_of(node)
        if not isinstance(value, torch.Tensor) or not nodes.holds_device(value):
            continue
        if node in gradients:
            later = [user for user in node.users if user > start and user.op != "output"]
        else:
            later = [user for user in node.users if user in members]
        if later:
            readers[node] = later
    pairs = _insert_barrier(graph, start, readers)
    gradients.update([new for old, new in pairs if old in gradients])


def fence_run(graph: Graph, run: list[Node]) -> None:
    """The same for repeated nodes that stand just before the one that needs them, in a graph that
    has both passes. That node's other inputs say when their turn has come."""
    members, user = set(run), run[-1].next
    schema = getattr(user.target, "_schema", None)
    is_pure = schema is not None and not any(each.alias_info for each in schema.arguments)
    readers: dict[Node, list[Node]] = defaultdict(list)
    for reader in (*run, user) if is_pure else run:
        if reader.target is torch.ops._c10d_functional.wait_tensor.default:
            continue  # it must get the collective's own result
        for node in reader.all_input_nodes:
            value = nodes.value_of(node)
            if (
                node not in members
                and isinstance(value, torch.Tensor)
                and nodes.holds_device(value)
            ):
                readers[node].append(reader)
    _insert_barrier(graph, run[0], readers)


def _insert_barrier(
    graph: Graph, start: Node, readers: dict[Node, list[Node]]
) -> list[tuple[Node, Node]]:
    """Gives each node with what its readers now read."""
    pairs: list[tuple[Node, Node]] = []
    if not readers:
        return pairs
    with graph.inserting_before(start):
        barrier = graph.call_function(torch.ops.torchtpu.barrier.default, (list(readers),))
        barrier.meta["val"] = [nodes.value_of(node) for node in readers]
        for index, (node, users) in enumerate(readers.items()):
            fenced = graph.call_function(operator.getitem, (barrier, index))
            fenced.meta["val"] = nodes.value_of(node)
            pairs.append((node, fenced))
            for user in users:
                user.replace_input_with(node, fenced)
    return pairs
