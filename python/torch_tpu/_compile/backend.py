"""The entry point: AOTAutograd makes ATen graphs, and each is cut into traced segments."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch.fx import GraphModule

from torch_tpu._compile import checkpointing, floats, nodes, splitting
from torch_tpu._compile.options import Options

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

    def lower(graph: GraphModule, _inputs: object, visible: int | None = None) -> splitting.Boxed:
        _relax_views(graph)
        return splitting.split(graph, chosen.name, visible)

    def lower_forward(graph: GraphModule, inputs: object) -> splitting.Boxed:
        metadata = torch._guards.TracingContext.get().fw_metadata
        return lower(graph, inputs, metadata.num_forward_returns if metadata else None)

    return aot_autograd(
        fw_compiler=lower_forward,
        bw_compiler=lower,
        inference_compiler=lower,
        partition_fn=checkpointing.partition,
        decompositions=floats.DECOMPOSITIONS,
        keep_inference_input_mutations=True,
    )(module, example_inputs)


def uses_device(module: GraphModule) -> bool:
    """Whether one of Dynamo's graphs takes or makes a "tpu" tensor."""
    return any(nodes.holds_device(node.meta.get("example_value")) for node in module.graph.nodes)


def _relax_views(module: GraphModule) -> None:
    """A view was legal for the strides that PyTorch predicted, which need not be the real ones.

    The graph writes only to whole inputs, so a copy in a view's place changes no value.
    """
    for view in (_aten.view.default, _aten._unsafe_view.default):
        for node in module.graph.find_nodes(op="call_function", target=view):
            node.target = _aten.reshape.default
