"""Mixtures of experts, behind SGLang's interfaces."""

import functools
from collections.abc import Callable
from typing import Any

from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput
from sglang.srt.layers.moe.topk import StandardTopKOutput
from torch import Tensor

from torchtpu._serving import experts, staging


def route(
    original: Callable[..., Any], router: Any, states: Tensor, router_logits: Tensor, **others: Any
) -> Any:
    given = router.topk_config
    if given.custom_routing_function:
        return original(router, states, router_logits, **others)
    groups, kept = (given.num_expert_group, given.topk_group) if given.use_grouped_topk else (1, 1)
    # Its grouped routing with a bias takes sigmoids, whatever the model names.
    has_sigmoids = given.use_grouped_topk and given.correction_bias is not None
    routing = experts.Routing(
        given.top_k,
        "sigmoid" if has_sigmoids else given.scoring_func,
        given.renormalize,
        groups,
        kept,
        given.correction_bias,
        given.routed_scaling_factor if given.apply_routed_scaling_factor_on_output else 1,
    )
    return StandardTopKOutput(*routing.choose(router_logits), router_logits)


def mix(layer: Any, dispatched: Any, projection_of: Callable[[str], experts.Projection]) -> Any:
    given, chosen = layer.moe_runner_config, dispatched.topk_output
    experts.refuse(
        {
            "expert parallelism": layer.moe_ep_size > 1,
            "fused shared experts": layer.num_fused_shared_experts,
            "biases": layer.with_bias,
            "a clamped activation": given.gemm1_alpha
            or given.gemm1_clamp_limit
            or given.swiglu_limit,
            "results that are not summed": given.no_combine,
            # Some of its models apply it themselves off CUDA, and others leave it to the kernel.
            "a routed_scaling_factor": given.routed_scaling_factor not in (None, 1),
        }
    )
    mixture = experts.Experts(
        layer.num_local_experts,
        projection_of("w13"),
        experts.activation_named(given.activation, given.is_gated),
        projection_of("w2"),
        given.apply_router_weight_on_input,
    )
    mixed = mixture.mix(dispatched.hidden_states, chosen.topk_weights, chosen.topk_ids)
    return StandardCombineInput(mixed)


def add_shared(
    _original: object, states: Tensor, gate: Tensor, shared: Tensor, routed: Tensor
) -> None:
    """Qwen's shared expert has a gate of its own, for which SGLang has only a Triton kernel."""
    routed += (states.float() * gate).sum(1, keepdim=True).sigmoid() * shared


def create_plain(original: Callable[..., None], method: Any, layer: Any, **sizes: Any) -> None:
    original(method, layer, **sizes)
    staging.begin(layer)


def finish_plain(_original: object, _method: object, layer: Any) -> None:
    staging.finish(layer)


def mix_plain(_original: object, _method: object, layer: Any, dispatch_output: Any) -> Any:
    return mix(
        layer,
        dispatch_output,
        lambda prefix: functools.partial(experts.project, getattr(layer, f"{prefix}_weight")),
    )
