"""The functions of SGLang that we wrap or replace. The front end loads this too, and has no
device."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from torch_tpu import tpu
from torch_tpu._startup import _versions
from torchtpu._serving import steps

_ELEMENTWISE = "sglang.kernels.ops.elementwise.elementwise"
_EXPERTS = "sglang.srt.layers.quantization.unquant.UnquantizedFusedMoEMethod"
_GROUP = "sglang.srt.distributed.parallel_state.GroupCoordinator"
_LORA = "sglang.srt.lora"
_MANAGERS = "sglang.srt.managers"
_RUNNER = "sglang.srt.model_executor.model_runner"


def _prepare_worker(_original: object, runner: Any) -> None:
    """Takes the place of binding threads to cores, which comes just before the ranks meet."""
    per_host = runner.ps.tp_size // runner.server_args.nnodes
    steps.prepare_worker(runner.ps.tp_rank % per_host, per_host)
    runner.local_omp_cpuid = None


def _free_gibibytes(
    _original: object,
    *_args: object,
    distributed: bool = False,
    cpu_group: Any = None,
    **_others: object,
) -> float:
    is_cpu = tpu.get_device_properties().platform == "cpu"
    free = torch.tensor((steps.CACHE_BYTES_ON_A_CPU if is_cpu else tpu.mem_get_info()[0]) / 2**30)
    if distributed:
        dist.all_reduce(free, dist.ReduceOp.MIN, cpu_group)
    return free.item()


def _load_on_the_device(original: Callable[..., Any], **arguments: Any) -> Any:
    model = arguments["model_config"]
    features = {
        f"weights quantised by {model.quantization}": model.quantization
        not in (None, "compressed-tensors"),
        "latent attention (MLA)": model.attention_arch.name == "MLA",
    }
    if refused := [name for name, is_asked in features.items() if is_asked]:
        raise ValueError(f'SGLang on the "tpu" device does not support {", ".join(refused)}.')
    return original(**arguments | {"device": "tpu"})


def _all_reduce(_original: object, group: Any, tensor: torch.Tensor) -> torch.Tensor:
    """Its own collectives are custom ops, with kernels only for the devices that it lists."""
    if group.world_size > 1:
        dist.all_reduce(tensor, group=group.device_group)
    return tensor


def _all_gather(_original: object, group: Any, output: torch.Tensor, input: torch.Tensor) -> None:
    _versions.all_gather_single(output, input, group.device_group)


def _compile(_original: object, runner: Any, **_options: object) -> None:
    from torchtpu_sglang._running import Model

    runner.eager_runner = runner.prefill_cuda_graph_runner = runner.decode_cuda_graph_runner = None
    runner.on_the_device = Model(runner)


def _forward(_original: object, runner: Any, forward_batch: Any, *_others: object) -> Any:
    return runner.on_the_device.step(forward_batch)


def _refuse_request(original: Callable[..., Any], manager: Any, request: Any, tokens: Any) -> Any:
    """SGLang leaves these numbers unchecked, and they would fail the step of every request."""
    words = manager.model_config.vocab_size
    if outside := [token for token in tokens or () if not 0 <= token < words]:
        raise ValueError(f"The token {outside[0]} is outside the vocabulary of {words}.")
    if not 0 <= (getattr(request, "top_logprobs_num", 0) or 0) <= words:
        raise ValueError(f"top_logprobs_num must be between 0 and {words}.")
    if getattr(request, "return_hidden_states", False) or request.input_embeds is not None:
        raise ValueError(
            'SGLang on the "tpu" device does not support hidden states or input embeddings.'
        )
    return original(manager, request, tokens)


def _add_statistics(original: Callable[..., Any], *arguments: Any) -> Any:
    """For /server_info."""
    reply = original(*arguments)
    reply.internal_state["torchtpu"] = steps.statistics()
    return reply


def _later(module: str, name: str) -> Callable[..., Any]:
    """Imports the hook at its first call, so that the front end does not."""

    def hook(*arguments: Any, **named: Any) -> Any:
        found = importlib.import_module(f"torchtpu_sglang.{module}")
        return getattr(found, name)(*arguments, **named)

    return hook


def register() -> None:
    for target, hook in {
        f"{_RUNNER}.ModelRunner.init_threads_binding": _prepare_worker,
        "sglang.srt.distributed.bootstrap._init_cpu_threads_env": lambda *_, **__: None,
        f"{_GROUP}.all_reduce": _all_reduce,
        f"{_GROUP}.all_gather_into_tensor": _all_gather,
        "sglang.srt.utils.common.get_available_gpu_memory": _free_gibibytes,
        f"{_RUNNER}.load_model_with_memory_saver": _load_on_the_device,
        f"{_RUNNER}.ModelRunner.init_cuda_graphs": _compile,
        f"{_RUNNER}.ModelRunner._forward_raw": _forward,
        f"{_RUNNER}.ModelRunner.sample": _later("_choosing", "sample"),
        f"{_RUNNER}.ModelRunner.compute_logprobs_only": _later("_choosing", "on_the_host"),
        "sglang.srt.beam_search.logits_capture.capture_pre_sample_logits": _later(
            "_choosing", "read_for_beams"
        ),
        "sglang.srt.layers.moe.topk.TopK.forward_native": _later("_experts", "route"),
        f"{_ELEMENTWISE}.fused_gate_sigmoid_mul_add": _later("_experts", "add_shared"),
        f"{_EXPERTS}.create_weights": _later("_experts", "create_plain"),
        f"{_EXPERTS}.process_weights_after_loading": _later("_experts", "finish_plain"),
        f"{_EXPERTS}.apply": _later("_experts", "mix_plain"),
        f"{_LORA}.lora_manager.get_backend_from_name": _later("_adapters", "backend_class"),
        f"{_LORA}.lora_manager.LoRAManager._notify_lora_slots_updated": _later(
            "_adapters", "upload"
        ),
        f"{_LORA}.mem_pool.LoRAMemoryPool.init_buffers": _later(
            "_adapters", "keep_pool_on_the_host"
        ),
        f"{_MANAGERS}.tokenizer_manager.TokenizerManager._validate_one_request": _refuse_request,
        f"{_MANAGERS}.scheduler.Scheduler.get_internal_state": _add_statistics,
    }.items():
        HookRegistry.register(target, hook, HookType.AROUND)
