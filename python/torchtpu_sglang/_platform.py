"""SGLang's scheduler keeps its tables in tensors of its "device", whose shapes change with every
step. So that device is the host, and only the model and its KV cache are on ours."""

from typing import Any

from sglang.srt.platforms.interface import PlatformEnum, SRTPlatform

_DEFAULTS = {"chunked_prefill_size": 2048, "max_running_requests": 64, "mem_fraction_static": 0.8}
_FIXED = {
    "device": "cpu",
    "attention_backend": "torch_native",  # so that the scheduler uses no Triton; it is never called
    "sampling_backend": "pytorch",
    "page_size": 1,
    "disable_overlap_schedule": True,
    "disable_custom_all_reduce": True,
    "disable_hybrid_swa_memory": True,
}


class TpuPlatform(SRTPlatform):
    _enum = PlatformEnum.OOT
    device_name, device_type = "tpu", "cpu"

    def apply_server_args_defaults(self, server_args: Any) -> None:
        unset = {name: x for name, x in _DEFAULTS.items() if getattr(server_args, name) is None}
        for name, value in (unset | _FIXED).items():
            setattr(server_args, name, value)

    def get_device(self, device_id: int | None = None) -> str:
        return "cpu"

    def get_default_attention_backend(self) -> str:
        return "torch_native"

    def get_torch_distributed_backend_str(self) -> str:
        return "tpu_dist"

    def get_compile_backend(self, mode: str | None = None) -> str:
        return "eager"

    def get_device_total_memory(self, device_id: int = 0) -> int:
        """Unknown, since asking would claim the chip. It only picks defaults, which we give."""
        return 0

    def get_quantization_config(self, quantization: str) -> type | None:
        from torchtpu_sglang._quantised import Config

        return Config if quantization == "compressed-tensors" else None

    def get_mha_kv_pool_cls(self) -> type:
        from torchtpu_sglang._running import Pool

        return Pool

    def get_paged_allocator_cls(self) -> Any:
        from sglang.srt.mem_cache.allocator import TokenToKVPoolAllocator

        return lambda size, page_size, **others: TokenToKVPoolAllocator(size, **others)
