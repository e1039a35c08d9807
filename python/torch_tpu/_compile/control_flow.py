"""cond, while_loop, scan and map as control flow on the device.

Inside a trace, each body runs once between markers. Outside one, and for what the device cannot
carry, PyTorch's own implementation runs. It reads the predicates, which ends a trace.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from torch_tpu import _core
from torch_tpu._compile import nodes
from torch_tpu._ops import _markers

Body = Callable[..., Any]

_higher_order = torch.ops.higher_order


def lower_control_flow(graph_module: GraphModule, *, for_export: bool = False) -> None:
    """Rewrites the control flow in a graph and in its subgraphs into calls of this module.

    A node that would spoil a trace is left to run between two. An export has only the one.
    """
    bodies = {name: m for name, m in graph_module.named_children() if isinstance(m, GraphModule)}
    for body in bodies.values():
        lower_control_flow(body, for_export=for_export)
        body.recompile()
    for node in graph_module.graph.nodes:
        if node.op != "call_function" or node.target not in _LOWERINGS or node.kwargs:
            continue
        own = [bodies[source.target] for source in node.all_input_nodes if source.target in bodies]
        if any(map(nodes.is_write, _all_nodes(own))):  # a write could not leave its block
            continue
        if for_export or _is_traceable(node, own):
            node.target = _LOWERINGS[node.target]


def cond(predicate: Any, if_true: Body, if_false: Body, operands: Sequence[Any]) -> Any:
    if _is_traced([predicate]):
        chosen = _choose(predicate.reshape(()).bool(), if_true, if_false, operands)
        if chosen is not None:
            return chosen
    return _higher_order.cond(predicate, if_true, if_false, operands)


def while_loop(goes_on: Body, body: Body, initial: Sequence[Any], others: Sequence[Any]) -> Any:
    if not _is_traced(initial) or not _is_on_device(first := goes_on(*initial, *others)):
        return _higher_order.while_loop(goes_on, body, initial, others)
    _, *carried = _markers.begin_while([first, *initial])
    carried = _laid_out(body(*_laid_out(carried, initial), *others), initial)
    _, *final = _markers.end_loop([goes_on(*carried, *others), *carried])
    return tuple(_laid_out(final, initial))


def scan(combine: Body, initial: Sequence[Any], xs: Sequence[Any], others: Sequence[Any]) -> Any:
    if not _is_traced([*initial, *xs]) or not xs or not len(xs[0]):
        return _higher_order.scan(combine, initial, xs, others)
    count, length = len(initial), len(xs[0])
    # This pass only tells the rows' types. Nothing uses its results, so it is never computed.
    samples = combine(*initial, *(x[0].contiguous() for x in xs), *others)[count:]
    stacks = [row.new_zeros((length, *row.shape)) for row in samples if row is not None]

    steps = xs[0].new_full((), length, dtype=torch.int32)
    step, *state = _markers.begin_for([steps, *initial, *stacks])
    taken = (_markers.take_row(x, step) for x in xs)
    results = combine(*_laid_out(state[:count], initial), *taken, *others)
    rows = (row for row in results[count:] if row is not None)
    stacks = [_markers.put_row(s, step, row) for s, row in zip(state[count:], rows, strict=True)]
    _, *state = _markers.end_loop([step, *results[:count], *stacks])

    return (*_laid_out(state[:count], initial), *_in_place_of_tensors(state[count:], samples))


def map_rows(body: Body, xs: Sequence[Any], others: Sequence[Any]) -> Any:
    if not _is_traced(xs) or not len(xs[0]):
        return _higher_order.map_impl(body, xs, others)
    return scan(body, (), xs, others)


_LOWERINGS: dict[object, Body] = {
    _higher_order.cond: cond,
    _higher_order.while_loop: while_loop,
    _higher_order.scan: scan,
    _higher_order.map_impl: map_rows,
}


def _all_nodes(bodies: Iterable[GraphModule]) -> Iterator[Node]:
    for module in (module for body in bodies for module in body.modules()):
        yield from module.graph.nodes if isinstance(module, GraphModule) else ()


def _is_traceable(node: Node, bodies: Sequence[GraphModule]) -> bool:
    if any(map(nodes.is_host_tensor, nodes.tensors_in(nodes.value_of(node)))):
        return False
    if node.target is not _higher_order.cond and any(map(nodes.is_random, _all_nodes(bodies))):
        return False
    return all(
        inner.op == "placeholder" or place in (nodes.Place.CONSTANT, nodes.Place.TRACED)
        for body in bodies
        for inner, place in nodes.assign_places(body.graph).items()
    )


def _is_on_device(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.device.type == "tpu"


def _is_traced(values: Iterable[object]) -> bool:
    return _core.call("tt_is_tracing") and all(map(_is_on_device, values))


def _choose(
    predicate: torch.Tensor, if_true: Body, if_false: Body, operands: Sequence[Any]
) -> tuple[Any, ...] | None:
    """Gives None if the branches differ in what must be known without the predicate."""
    _markers.begin_if([predicate])
    first = if_true(*operands)
    tensors = list(filter(_is_on_device, first))
    _markers.begin_else([predicate, *tensors])
    second = if_false(*operands)
    if not all(_agree(*pair) for pair in zip(first, second, strict=True)):
        return None
    _, *chosen = _markers.end_if([predicate, *filter(_is_on_device, second)])
    return _in_place_of_tensors(_laid_out(chosen, tensors), first)


def _agree(first: Any, second: Any) -> bool:
    if _is_on_device(first) and _is_on_device(second):
        return bool(first.shape == second.shape and first.dtype == second.dtype)
    return not (torch.is_tensor(first) or torch.is_tensor(second)) and first == second


def _in_place_of_tensors(tensors: Iterable[torch.Tensor], values: Sequence[Any]) -> tuple[Any, ...]:
    remaining = iter(tensors)
    return tuple(next(remaining) if _is_on_device(value) else value for value in values)


def _laid_out(tensors: Sequence[torch.Tensor], likes: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Markers give contiguous tensors, while the graph's views count on the original strides."""
    return [
        tensor if like.is_contiguous() else torch.empty_like(like).copy_(tensor)
        for tensor, like in zip(tensors, likes, strict=True)
    ]
