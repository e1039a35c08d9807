"""TorchTitan's trainers."""

import functools
import itertools
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.fx import GraphModule

from torch_tpu._adapters import experts

# These ask Triton about a GPU, or write kernels for one. XLA orders and fuses the step itself.
_GPU_PASSES = {
    "joint_transformer_block_bucketing_reordering_pass",
    "schedule_fsdp_comms_to_dense_regions_pass",
    "annotate_flex_attention_for_regional_inductor_pass",
    "annotate_rmsnorm_for_regional_inductor_pass",
    "regional_inductor_pass",
    "full_inductor_compilation_pass",
    "insert_kernel_annotations_pass",
    "cudagraph_pass",
}


def _set_timeout(timeout: timedelta, group: dist.ProcessGroup | None = None) -> None:
    (group or dist.distributed_c10d._get_default_group()).set_timeout(timeout)


def supply_set_timeout(_module: object) -> None:
    """TorchTitan 0.3 calls it after its first step, on any device, and PyTorch 2.13 lacks it."""
    vars(dist).setdefault("set_timeout", _set_timeout)


def _fence_recomputation(module: GraphModule, _inputs: object) -> GraphModule:
    """XLA would merge each repeated op with its original, and so keep all weights whole."""
    from torch_tpu._compile import checkpointing

    order = list(module.graph.nodes)
    runs = itertools.groupby(order, lambda node: node.name.endswith("_recomputed"))
    for run in [list(nodes) for is_recomputed, nodes in runs if is_recomputed]:
        checkpointing.fence_run(module.graph, run)
    module.recompile()
    return module


def keep_passes_that_suit(module: Any) -> None:
    """Takes the passes of GraphTrainer, which runs SimpleFSDP."""
    apply = module.apply_graph_passes

    @functools.wraps(apply)
    def apply_ours(graph: Any, inputs: Any, passes: Any, **options: Any) -> Any:
        if any(isinstance(x, Tensor) and x.device.type == "tpu" for x in inputs):
            passes = [each for each in passes if module._get_pass_name(each) not in _GPU_PASSES]
            passes.append(_fence_recomputation)
        return apply(graph, inputs, passes, **options)

    module.apply_graph_passes = apply_ours


def exchange_tokens_in_fixed_shapes(module: Any) -> None:
    """Its expert parallelism reads the sizes of each exchange from the device."""
    kind = getattr(module, "AllToAllTokenDispatcher", None)
    if not hasattr(module, "BaseEPTokenDispatcher") or kind is None:  # another version's interface
        return
    dispatch, combine = kind.dispatch, kind.combine

    def suits(self: Any, tokens: Tensor) -> bool:
        if type(self) is not kind or self.ep_mesh is None:  # a subclass has rows of its own form
            return False
        return experts.suits(tokens, min(self.ep_mesh.size(), self.num_experts / self.top_k))

    @functools.wraps(dispatch)
    def dispatch_to_all(self: Any, x: Tensor, scores: Tensor, ids: Tensor, counts: Tensor) -> Any:
        if not suits(self, x):
            return dispatch(self, x, scores, ids, counts)
        group = self.ep_mesh.get_group()
        held = self.num_experts // group.size()
        seating = experts.seat(
            experts.held_here(experts.share(ids.int(), group), held, group), held
        )
        rows = seating.rows_of(experts.share(x, group))
        return rows, seating.counts, (seating, experts.share(scores, group))

    @functools.wraps(combine)
    def combine_from_all(self: Any, rows: Tensor, metadata: Any, x: Tensor) -> Any:
        if not suits(self, x):
            return combine(self, rows, metadata, x)
        seating, scores = metadata
        return experts.bring_back(seating.weighted_sums(rows, scores), self.ep_mesh.get_group())

    kind.dispatch, kind.combine = dispatch_to_all, combine_from_all
