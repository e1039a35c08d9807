"""What vLLM asks before it starts a worker. Nothing here opens the device."""

from typing import Any

import torch
from vllm.exceptions import VLLMValidationError
from vllm.platforms.interface import Platform, PlatformEnum

CACHE_DTYPES: dict[str, Any] = {
    "auto": None,  # the model's
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}
_REFUSED_SETTINGS = ("logprob_token_ids", "thinking_token_budget", "trace_decode_token_ids")


def _refused_speculation(config: Any) -> dict[str, Any]:
    if not (asked := config.speculative_config):
        return {}
    has_model = asked.method == "draft_model"
    ranks = config.parallel_config.tensor_parallel_size
    return {
        f"speculation by {asked.method}": asked.method not in ("ngram", "draft_model"),
        "parallel drafting": asked.parallel_drafting,
        "a draft model with another vocabulary": asked.use_heterogeneous_vocab,
        "a draft model on fewer devices": has_model
        and asked.draft_parallel_config.tensor_parallel_size != ranks,
        "a draft model for a multimodal model": has_model
        and config.model_config.is_multimodal_model,
    }


def _refused_features(config: Any) -> list[str]:
    model, parallel, cache = config.model_config, config.parallel_config, config.cache_config
    takes_media = model.is_multimodal_model and not model.multimodal_config.language_model_only
    features = {
        "fully sharded LoRA adapters": config.lora_config
        and config.lora_config.fully_sharded_loras,
        "LoRA adapters for a vision tower": config.lora_config
        and config.lora_config.enable_tower_connector_lora,
        **_refused_speculation(config),
        "KV transfer": config.kv_transfer_config,
        "weight transfer engines": config.weight_transfer_config,
        "sleep mode": model.enable_sleep_mode,
        f"--kv-cache-dtype {cache.cache_dtype}": cache.cache_dtype not in CACHE_DTYPES,
        f"weights quantised by {model.quantization}": model.quantization
        not in (None, "compressed-tensors"),
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "context parallelism": parallel.decode_context_parallel_size > 1
        or parallel.prefill_context_parallel_size > 1,
        "latent attention (MLA)": model.use_mla,
        "attention in both directions within images": model.is_mm_prefix_lm,
        "images that enter several layers (DeepStack)": takes_media
        and getattr(getattr(model.hf_config, "vision_config", None), "deepstack_visual_indexes", 0),
        "positions in four axes": model.uses_xdrope_dim,
        "pruning of media": model.multimodal_config
        and model.multimodal_config.is_multimodal_pruning_enabled(),
        "encoder-decoder models": model.is_encoder_decoder,
        "state-space layers": model.is_hybrid or model.is_attention_free,
        "prompt embeddings": model.enable_prompt_embeds,
        f"--logprobs-mode {model.logprobs_mode}": model.logprobs_mode != "raw_logprobs",
    }
    return [name for name, is_asked in features.items() if is_asked]


class TpuPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = "tpu"
    dispatch_key = "PrivateUse1"
    dist_backend = "tpu_dist"
    simple_compile_backend = "eager"  # its ops join the step's program as they are

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, **_others: Any
    ) -> str:
        if attn_selector_config.attn_type == "encoder_only":
            return "torchtpu_vllm._encoder_attention.Backend"
        return "torchtpu_vllm._attention.Backend"

    @classmethod
    def get_punica_wrapper(cls) -> str:
        return "torchtpu_vllm._adapters.Products"

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return "torchtpu"

    @classmethod
    def set_device(cls, device: torch.device) -> None:
        """A worker has one device, which all its threads use."""

    @classmethod
    def import_kernels(cls) -> None:
        """None of vLLM's compiled ops is used."""

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def inference_mode(cls) -> Any:
        return torch.no_grad()

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        torch.manual_seed(seed)

    @classmethod
    def check_if_supports_dtype(cls, dtype: torch.dtype) -> None:
        """All of vLLM's are."""

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        from vllm.config import CompilationMode, CUDAGraphMode  # it imports this module

        if vllm_config.model_config and (refused := _refused_features(vllm_config)):
            raise ValueError(f'vLLM on the "tpu" device does not support {", ".join(refused)}.')
        compilation, parallel = vllm_config.compilation_config, vllm_config.parallel_config
        compilation.mode, compilation.cudagraph_mode = CompilationMode.NONE, CUDAGraphMode.NONE
        compilation.custom_ops, compilation.ir_enable_torch_wrap = ["none"], False
        if vllm_config.speculative_config:  # the next guesses need the tokens on the host
            vllm_config.scheduler_config.async_scheduling = False
        parallel.disable_custom_all_reduce = True
        if parallel.worker_cls == "auto":
            parallel.worker_cls = "torchtpu_vllm._worker.Worker"

    @classmethod
    def validate_request(cls, processed_inputs: Any, params: Any) -> None:
        for name in _REFUSED_SETTINGS:
            if getattr(params, name, None) is not None:
                raise VLLMValidationError(f'vLLM on the "tpu" device does not support {name}.')
