"""A short way through autograd for small, plain training graphs.

AOTAutograd's run-time wrappers allow for mutation, aliasing, subclasses and dynamic sizes. They
cost more than recording a dozen eager ops, and would make a small model slower when compiled: with
them, the benchmark's `mlp` takes 1.16 times as long.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._functorch._aot_autograd.schemas import OutputType, ViewAndMutationMeta
from torch._subclasses import FakeTensor
from torch.fx import GraphModule

from torch_tpu._compile import nodes
from torch_tpu._compile.splitting import Boxed

# Beyond this many of Dynamo's nodes, the eager ops that are saved outweigh the wrappers.
_MAX_NODES = 64


def may_suit(module: GraphModule) -> bool:
    """Whether one of Dynamo's graphs is small, and takes and gives only plain tensors."""
    graph = module.graph
    ends = [*graph.find_nodes(op="placeholder"), *graph.output_node().all_input_nodes]
    return (
        len(graph.nodes) <= _MAX_NODES
        and all(type(node.meta.get("example_value")) is FakeTensor for node in ends)
        and not module.state_dict()
        and torch.is_grad_enabled()
        and not torch._C._is_any_autocast_enabled()
        and not torch._dynamo.config.compiled_autograd
    )


def suits(input_count: int, metadata: ViewAndMutationMeta, backward: GraphModule) -> bool:
    """Whether the wrappers would do nothing but save tensors and pass one gradient."""
    outputs, inputs = metadata.output_info, metadata.input_info
    (gradients,) = backward.graph.output_node().args
    assert isinstance(gradients, list | tuple)
    passed = [nodes.value_of(node) for node in backward.graph.find_nodes(op="placeholder")]
    return (
        [(each.output_type, each.requires_grad) for each in outputs]
        == [(OutputType.non_alias, True)]
        and metadata.num_forward_returns == len(metadata.subclass_tangent_meta) == 1
        and len(inputs) == input_count
        and [each.requires_grad for each in inputs] == [each is not None for each in gradients]
        and not any(each.mutates_data or each.mutates_metadata for each in inputs)
        and all(isinstance(value, Tensor) for value in passed)
        and passed[-1].is_contiguous()
        and not metadata.num_tensors_saved_with_no_vc_check
        and not metadata.dynamic_outputs
        and not metadata.tokens
        and metadata.grad_enabled_mutation is None
    )


class _LastDerivative(torch.autograd.Function):
    """A backward pass under create_graph=True, which has no derivative of its own."""

    @staticmethod
    def forward(_context: Any, backward: Boxed, _anchor: Tensor, *inputs: Tensor) -> Any:
        return tuple(backward(list(inputs)))

    @staticmethod
    def backward(_context: Any, *_gradients: Tensor) -> Any:
        raise RuntimeError("torch.compile does not support double backward")


def join(run_forward: Boxed, run_backward: Boxed) -> Callable[..., Any]:
    class CompiledFunction(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, *inputs: Tensor) -> Any:
            result, *saved = run_forward(list(inputs))
            # A saved view of the result would keep its own graph alive.
            context.save_for_backward(*[x.detach() if x._is_view() else x for x in saved])
            return result

        @staticmethod
        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def backward(context: Any, gradient: Any) -> Any:
            if hasattr(gradient, "__coerce_same_metadata_as_tangent__"):  # a pending collective
                gradient = gradient.__coerce_same_metadata_as_tangent__(None, Tensor)
            inputs = [*context.saved_tensors, gradient.contiguous()]
            context.maybe_clear_saved_tensors()
            if torch.is_grad_enabled():
                anchor = torch.empty(0, requires_grad=True)
                return _LastDerivative.apply(run_backward, anchor, *inputs)  # type: ignore[no-untyped-call]
            return tuple(run_backward(inputs))

    return lambda *inputs: (CompiledFunction.apply(*inputs),)  # type: ignore[no-untyped-call]
