"""Puts our layers in the place of those that call vLLM's kernels."""

import functools
from typing import Any

from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)
from vllm.model_executor.layers.quantization import register_quantization_config

from torchtpu_vllm import _experts, _quantised


@functools.cache
def _register_classes() -> None:
    MoERunner.register_oot(_experts.Runner)
    UnquantizedFusedMoEMethod.register_oot(_experts.PlainMethod)
    register_quantization_config("compressed-tensors")(_quantised.Config)


def register(config: Any) -> None:
    """Before a model is made. The front end read the quantisation with vLLM's own class."""
    _register_classes()
    config.quant_config = config.get_quantization_config(config.model_config, config.load_config)
