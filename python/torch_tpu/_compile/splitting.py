"""Cuts an ATen graph into traced segments, and an outer graph that runs at every call.

Most graphs are one segment. The outer graph holds what a trace cannot: work on the host, reads,
uploads and other libraries' ops. Nothing in a segment has an effect beyond its tensors, so a trace
that is given up, or made again, does no harm.
"""

import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.multiprocessing.reductions import StorageWeakRef

from torch_tpu._compile import nodes, running
from torch_tpu._compile.nodes import Place, value_of

Boxed = Callable[[list[Any]], Any]

_aten = torch.ops.aten
_STORAGE_OPS = ("as_strided", "sym_storage_offset", "sym_stride", "_reshape_alias")


def split(module: GraphModule, name: str, visible_outputs: int | None) -> Boxed:
    """Returns a function that takes a list of the inputs, and empties it.

    Outputs past `visible_outputs` are read only for their values, as saved tensors are.
    """
    places = nodes.assign_places(module.graph)
    outer = _OuterGraph(module, places, _storages_in_view(module.graph, visible_outputs))
    outer.copy_all(node for node, place in places.items() if place is Place.BEFORE)
    middle = [node for node, place in places.items() if place in (Place.TRACED, Place.BETWEEN)]
    for place, run in itertools.groupby(_with_items_in_place(middle), places.get):
        if place is Place.TRACED:
            outer.call_segment(name, list(run))
        else:
            outer.copy_all(run)
    outer.copy_all(node for node, place in places.items() if place is Place.AFTER)
    outer.copy(module.graph.output_node())
    function = running.node_by_node(outer.finish())
    function._boxed_call = True  # type: ignore[attr-defined]
    return function


def _with_items_in_place(run: Iterable[Node]) -> Iterable[Node]:
    """Each list is taken apart where it is made, since only tensors and numbers leave a segment."""
    ordered: dict[Node, None] = {}

    def add(node: Node) -> None:
        ordered[node] = None
        for user in node.users:
            if user.target is operator.getitem and user.all_input_nodes == [node]:
                add(user)

    for node in run:
        add(node)
    return ordered


def _storages_in_view(graph: Graph, visible_outputs: int | None) -> set[StorageWeakRef]:
    """Those whose identity or layout matters: written, returned, or addressed by strides."""
    outputs = graph.output_node().args[0]
    assert isinstance(outputs, Sequence)
    watched = [output for output in outputs[:visible_outputs] if isinstance(output, Node)]
    for node in graph.nodes:
        if nodes.is_write(node) or getattr(node.target, "__name__", "").startswith(_STORAGE_OPS):
            watched += node.all_input_nodes[:1]
    return set().union(*map(nodes.storages_of, watched))


def _upload(numbers: Sequence[Tensor]) -> Tensor:
    return torch.stack(tuple(numbers)).to("tpu")


class _Copier:
    """Builds a graph from another's nodes. Constants are copied as they are needed."""

    def __init__(self, source: GraphModule, places: dict[Node, Place]) -> None:
        self.graph = Graph()
        self.copies: dict[Node, Node] = {}
        self._source = source
        self._places = places
        self._attributes: dict[str, object] = {}

    def copy(self, node: Node) -> Node:
        if node not in self.copies:
            if node.op in ("get_attr", "call_module"):
                target = str(node.target)
                self._attributes[target] = operator.attrgetter(target)(self._source)
            self.copies[node] = self.graph.node_copy(node, self.copy)
        return self.copies[node]

    def copy_all(self, run: Iterable[Node]) -> None:
        for node in run:
            self.copy(node)

    def finish(self) -> GraphModule:
        return GraphModule(self._attributes, self.graph)


class _OuterGraph(_Copier):
    def __init__(
        self, source: GraphModule, places: dict[Node, Place], in_view: set[StorageWeakRef]
    ) -> None:
        super().__init__(source, places)
        self._in_view = in_view
        box = self.graph.placeholder("inputs")
        for index, node in enumerate(source.graph.find_nodes(op="placeholder")):
            self.copies[node] = self.graph.call_function(operator.getitem, (box, index))
        self.graph.call_method("clear", (box,))

    def call_segment(self, name: str, run: list[Node]) -> None:
        inner = _Copier(self._source, self._places)
        sources = self._sources_of(run)
        passed = [node for node in sources if not nodes.is_host_tensor(value_of(node))]
        for node in passed:
            inner.copies[node] = inner.graph.placeholder(node.name)
        arguments = [*map(self.copy, passed)]
        arguments += self._upload_numbers([x for x in sources if x not in inner.copies], inner)

        inner.copy_all(run)
        members = set(run)
        results = [node for node in run if not members.issuperset(node.users)]
        inner.graph.output([inner.copies[node] for node in results])

        copyable = {index for index, node in enumerate(passed) if self._is_copyable(node)}
        attribute = f"segment_{len(self._attributes)}"
        self._attributes[attribute] = running.Segment(name, inner.finish(), copyable)
        call = self.graph.call_method("run", (self.graph.get_attr(attribute), arguments))
        for index, node in enumerate(results):
            self.copies[node] = self.graph.call_function(operator.getitem, (call, index))
            if isinstance(value_of(node), torch.SymBool):  # a trace returns it as an int
                self.copies[node] = self.graph.call_function(operator.truth, (self.copies[node],))

    def _sources_of(self, run: list[Node]) -> list[Node]:
        """What the run takes from outside, be it directly or through constants."""
        seen = set(run)
        sources: list[Node] = []
        waiting = list(run)
        for node in waiting:
            for source in node.all_input_nodes:
                if source not in seen:
                    seen.add(source)
                    (waiting if self._places[source] is Place.CONSTANT else sources).append(source)
        return sources

    def _upload_numbers(self, numbers: list[Node], inner: _Copier) -> list[Node]:
        """Zero-dim host tensors would be baked in, so they travel, in one vector for each dtype."""
        by_dtype: dict[torch.dtype, list[Node]] = defaultdict(list)
        for node in numbers:
            by_dtype[value_of(node).dtype].append(node)
        vectors = [inner.graph.placeholder("numbers") for _ in by_dtype]
        for vector, group in zip(vectors, by_dtype.values(), strict=True):
            vector.target = vector.name
            for index, node in enumerate(group):
                inner.copies[node] = inner.graph.call_function(_aten.select.int, (vector, 0, index))
        return [
            self.graph.call_function(_upload, ([*map(self.copy, group)],))
            for group in by_dtype.values()
        ]

    def _is_copyable(self, node: Node) -> bool:
        return nodes.holds_device(value_of(node)) and self._in_view.isdisjoint(
            nodes.storages_of(node)
        )
