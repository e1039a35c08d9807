"""compressed-tensors checkpoints, behind SGLang's interfaces."""

import functools
from typing import Any

import torch
from sglang.srt.layers import parameter
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase
from sglang.srt.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
)

from torchtpu._serving import quantised, quantised_layers, staging
from torchtpu_sglang import _experts


class ExpertsMethod(FusedMoEMethodBase):
    def __init__(self, scheme: quantised.Scheme) -> None:
        self._scheme = scheme

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **others: Any,
    ) -> None:
        sizes = num_experts, hidden_size, intermediate_size_per_partition
        is_gated, loader = layer.moe_runner_config.is_gated, others["weight_loader"]
        quantised_layers.create_experts(self._scheme, layer, sizes, is_gated, params_dtype, loader)

    def process_weights_after_loading(self, layer: Any) -> None:
        staging.finish(layer)

    def create_moe_runner(self, layer: Any, moe_runner_config: Any) -> None:
        """Its runners call its kernels."""

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        projection_of = functools.partial(quantised_layers.projection_of, self._scheme, layer)
        return _experts.mix(layer, dispatch_output, projection_of)


class Config(CompressedTensorsConfig):
    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        quantised.check_checkpoint(config)
        made = super().from_config(config)
        for group in config["config_groups"].values():  # SGLang drops those of packed weights
            for target in group["targets"]:
                made.target_scheme_map[target]["input_activations"] = group.get("input_activations")
        return made

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @property
    def weight_block_size(self) -> Any:
        """SGLang's own looks only at the target "Linear"."""
        shapes = (group["weights"].block_structure for group in self.target_scheme_map.values())
        return next(filter(None, shapes), None)

    def get_linear_scheme(
        self, layer: Any, layer_name: str | None = None, matched_target: str | None = None
    ) -> Any:
        if not (group := self.get_scheme_dict(layer, layer_name, matched_target)):
            return None
        scheme = quantised.Scheme.of(group, self.quant_format)
        return quantised_layers.LinearScheme(scheme, parameter)

    def get_lm_head_scheme(self, layer: Any, layer_name: str | None = None) -> None:
        quantised.refuse({"a quantised lm_head": super().get_lm_head_scheme(layer, layer_name)})

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        if not isinstance(layer, FusedMoE):
            return super().get_quant_method(layer, prefix)
        scheme = quantised_layers.scheme_of_experts(self, layer, prefix)
        return ExpertsMethod(scheme) if scheme else None
