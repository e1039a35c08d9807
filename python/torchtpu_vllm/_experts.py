"""Mixtures of experts, behind vLLM's interfaces."""

import functools
from typing import Any

from torch import Tensor
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)

from torchtpu._serving import experts, staging

_PLAIN_ROUTERS = ("FusedTopKRouter", "FusedTopKBiasRouter", "GroupedTopKRouter")


def _route(router: Any, _states: Tensor, logits: Tensor, *_: object, **__: object) -> Any:
    routing = experts.Routing(
        router.top_k,
        router.scoring_func,
        router.renormalize,
        getattr(router, "num_expert_group", 1),
        getattr(router, "topk_group", 1),
        getattr(router, "e_score_correction_bias", None),
        getattr(router, "routed_scaling_factor", 1),
    )
    return routing.choose(logits)


class Runner(MoERunner):
    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        router, config, kind = self.router, self.moe_config, type(self.router).__name__
        experts.refuse(
            {
                kind: kind not in (*_PLAIN_ROUTERS, "CustomRoutingRouter"),
                "routing by token": getattr(router, "_hash_indices_table", None) is not None,
                "biases": config.has_bias,
                "a clamped activation": config.swiglu_limit is not None,
                "data parallelism": config.dp_size > 1 or config.is_sequence_parallel,
                "load balancing": config.moe_parallel_config.enable_eplb,
            }
        )
        if kind in _PLAIN_ROUTERS:  # theirs call compiled ops
            router._compute_routing = functools.partial(_route, router)

    def _select_forward(self) -> Any:
        """With no custom op around it."""
        return lambda *arguments: self._forward_impl(*arguments[:4])


class Method:
    """What plain and quantised experts share."""

    is_monolithic = False

    def projection_of(self, layer: Any, prefix: str) -> experts.Projection:
        return functools.partial(experts.project, getattr(layer, f"{prefix}_weight"))

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_shared: object
    ) -> Tensor:
        name, is_gated = layer.activation.value.removesuffix("_no_mul"), layer.activation.is_gated
        mixture = experts.Experts(
            layer.local_num_experts,
            self.projection_of(layer, "w13"),
            experts.activation_named(name, is_gated),
            self.projection_of(layer, "w2"),
            layer.apply_router_weight_on_input,
        )
        chosen = topk_ids if layer.expert_map is None else layer.expert_map[topk_ids]
        return mixture.mix(x, topk_weights, chosen)

    def process_weights_after_loading(self, layer: Any) -> None:
        staging.finish(layer)


class PlainMethod(Method, UnquantizedFusedMoEMethod):
    def create_weights(self, layer: Any, *sizes: Any, **others: Any) -> None:
        super().create_weights(layer, *sizes, **others)
        staging.begin(layer)
