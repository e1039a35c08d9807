"""The entry point: AOTAutograd makes ATen graphs, and each is cut into traced segments."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config as aot_config
from torch._functorch._aot_autograd.schemas import OutputType, ViewAndMutationMeta
from torch.fx import Graph, GraphModule, Node

from torch_tpu import _core
from torch_tpu._compile import (
    arrivals,
    checkpointing,
    control_flow,
    floats,
    marks,
    nodes,
    shortcut,
    splitting,
)
from torch_tpu._compile.options import Options, TpuCompileDebug
from torch_tpu._core.header import TtGraph

_aten = torch.ops.aten


def compile_graph(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """What torch.compile(backend="tpu") calls for each graph that Dynamo captures."""
    chosen = Options.parse(mode, options or {})
    compiler = _Compiler(chosen)
    compiler.note("pre_autograd_fx", module)
    may_take_shortcut = shortcut.may_suit(module)
    needs_backward_now = may_take_shortcut or chosen.debug_callback is not None
    with aot_config.patch(force_non_lazy_backward_lowering=needs_backward_now):
        through_autograd = aot_autograd(
            fw_compiler=compiler.forward,
            bw_compiler=compiler.backward,
            inference_compiler=compiler.inference,
            partition_fn=checkpointing.partition,
            decompositions=floats.DECOMPOSITIONS,
            keep_inference_input_mutations=True,
        )
        compiled = arrivals.compile_for_arrived(
            functools.partial(through_autograd, module), example_inputs
        )
    if chosen.debug_callback:
        chosen.debug_callback(compiler.debug)
    function = (may_take_shortcut and compiler.shortcut(len(example_inputs))) or compiled
    return marks.pass_on(example_inputs, function)


def uses_device(module: GraphModule) -> bool:
    """Whether one of Dynamo's graphs takes or makes a "tpu" tensor."""
    return any(nodes.holds_device(node.meta.get("example_value")) for node in module.graph.nodes)


class _Compiler:
    """Takes the graphs that AOTAutograd makes of one of Dynamo's."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self.debug = TpuCompileDebug()
        self._forward: tuple[ViewAndMutationMeta, splitting.Boxed] | None = None
        self._backward: tuple[GraphModule, splitting.Boxed] | None = None

    def note(self, stage: str, module: GraphModule) -> None:
        if self._options.debug_callback:
            self.debug.add(stage, module)

    def inference(self, module: GraphModule, _inputs: object) -> splitting.Boxed:
        self.note("post_autograd_fx_forward", module)
        function = self._lower(module, None)
        return _with_edges_marked(function, module.graph)

    def forward(self, module: GraphModule, _inputs: object) -> splitting.Boxed:
        self.note("post_autograd_fx_forward", module)
        metadata = torch._guards.TracingContext.get().fw_metadata
        assert metadata is not None
        if metadata.bw_donated_idxs:  # We write to no saved tensor, so retain_graph can be allowed.
            metadata.bw_donated_idxs.clear()
        _protect_saved_tensors(module.graph, metadata)
        self._forward = metadata, self._lower(module, metadata.num_forward_returns)
        return self._forward[1]

    def backward(self, module: GraphModule, _inputs: object) -> splitting.Boxed:
        self.note("post_autograd_fx_backward", module)
        _separate_gradients(module.graph)
        self._backward = module, self._lower(module, 0)
        return self._backward[1]

    def shortcut(self, input_count: int) -> Callable[..., Any] | None:
        if not self._forward or not self._backward:
            return None
        (metadata, forward), (module, backward) = self._forward, self._backward
        is_plain = shortcut.suits(input_count, metadata, module)
        return shortcut.join(forward, backward) if is_plain else None

    def _lower(self, module: GraphModule, visible_outputs: int | None) -> splitting.Boxed:
        relax_views(module)
        control_flow.lower_control_flow(module)
        return splitting.split(module, self._options.name, visible_outputs)


def _with_edges_marked(function: splitting.Boxed, graph: Graph) -> splitting.Boxed:
    """The core sees only single calls, so it is told where the graph begins and ends."""
    writes = (nodes.value_of(node) for node in graph.nodes if nodes.is_write(node))
    results = [*map(nodes.value_of, graph.output_node().all_input_nodes)]
    facts = TtGraph(
        len(graph.nodes), any(map(nodes.holds_device, writes)), nodes.holds_device(results)
    )

    def run(inputs: list[Any]) -> Any:
        _core.check("tt_pass_graph_edge", facts)
        outputs = function(inputs)
        _core.check("tt_pass_graph_edge", facts)
        return outputs

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def _protect_saved_tensors(graph: Graph, metadata: ViewAndMutationMeta) -> None:
    """AOTAutograd gives some outputs a new version counter, so a write to one would change a saved
    tensor unnoticed. That one is saved as a copy, which costs the device nothing."""
    if all(each.output_type is not OutputType.unsafe_view_alias for each in metadata.output_info):
        return
    output, count = graph.output_node(), metadata.num_forward_returns
    results: Any = output.args[0]
    visible = set().union(*(nodes.storages_of(x) for x in results[:count] if isinstance(x, Node)))
    saved = [
        _clone(x) if isinstance(x, Node) and visible & nodes.storages_of(x) else x
        for x in results[count:]
    ]
    output.args = ((*results[:count], *saved),)


def _clone(node: Node) -> Node:
    with node.graph.inserting_before(node.graph.output_node()):
        copy = node.graph.call_function(_aten.clone.default, (node,))
    copy.meta["val"] = nodes.value_of(node)
    return copy


def _separate_gradients(graph: Graph) -> None:
    """Autograd keeps a tensor that nobody else holds as a `grad`, even if it shares its memory."""
    taken = set().union(*map(nodes.storages_of, graph.find_nodes(op="placeholder")))
    output = graph.output_node()
    for gradient in output.all_input_nodes:
        storages = nodes.storages_of(gradient)
        if gradient.op != "placeholder" and not taken.isdisjoint(storages):
            output.replace_input_with(gradient, _clone(gradient))
        taken |= storages


def relax_views(module: GraphModule) -> None:
    """A view was legal for the strides that PyTorch predicted, which need not be the real ones.

    The graph writes only to whole inputs, so a copy in a view's place changes no value.
    """
    for view in (_aten.view.default, _aten._unsafe_view.default):
        for node in module.graph.find_nodes(op="call_function", target=view):
            node.target = _aten.reshape.default
    for body in module.children():
        if isinstance(body, GraphModule):
            relax_views(body)
            body.recompile()
