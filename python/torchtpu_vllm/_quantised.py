"""compressed-tensors checkpoints, behind vLLM's interfaces."""

from typing import Any

import torch
from vllm.model_executor import parameter
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
)
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from torchtpu._serving import experts, quantised, quantised_layers
from torchtpu_vllm import _experts


class ExpertsMethod(_experts.Method, FusedMoEMethodBase):
    def __init__(self, moe: Any, scheme: quantised.Scheme) -> None:
        super().__init__(moe)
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
        quantised_layers.create_experts(
            self._scheme,
            layer,
            sizes,
            self.moe.is_act_and_mul,
            params_dtype,
            others["weight_loader"],
        )

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """Only vLLM's kernels read it."""

    def projection_of(self, layer: Any, prefix: str) -> experts.Projection:
        return quantised_layers.projection_of(self._scheme, layer, prefix)


class Config(CompressedTensorsConfig):
    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        quantised.check_checkpoint(config)
        return super().from_config(config)

    def get_scheme(self, layer: Any, layer_name: str | None = None) -> Any:
        if not (group := self.get_scheme_dict(layer, layer_name)):
            return None
        scheme = quantised.Scheme.of(group, self.quant_format)
        return quantised_layers.LinearScheme(scheme, parameter)

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        if isinstance(layer, RoutedExperts):
            scheme = quantised_layers.scheme_of_experts(self, layer, prefix)
            return ExpertsMethod(layer.moe_config, scheme) if scheme else None
        if isinstance(layer, LinearBase | ParallelLMHead):
            return super().get_quant_method(layer, prefix)
        if isinstance(layer, VocabParallelEmbedding):
            quantised.refuse({"quantised embeddings": self.get_scheme_dict(layer, prefix)})
        return None
