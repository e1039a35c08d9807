"""Mends the places where other libraries misroute the "tpu" device. Each adapter loads only when
its library does, and has a test in tests/ecosystem that says when it can go."""

import functools
import importlib
from typing import Any

from torch_tpu._startup._imports import after_import

# A library's module, and the function of this package that takes it.
# The first ones cannot wait for the device: they are told its name, or mend a function that others
# import by name. Until it is asked for they change nothing.
_EARLY_ADAPTERS = {
    "safetensors": "hugging_face.open_safetensors_on_the_device",
    "sentence_transformers.util.environment": "hugging_face.offer_the_device",
    "lightning.pytorch.trainer.connectors.accelerator_connector": "lightning.route_the_name",
}
_ADAPTERS = {
    "transformers.utils.import_utils": "hugging_face.forget_the_hardware",
    "accelerate.state": "hugging_face.join_accelerates_ranks",
    "transformers.trainer": "hugging_face.checkpoint_the_generator",
    "transformers.pipelines.base": "hugging_face.run_pipelines_on_the_device",
    "transformers.quantizers.quantizer_bnb_4bit": "hugging_face.quantise_on_the_device",
    "transformers.quantizers.quantizer_bnb_8bit": "hugging_face.quantise_on_the_device",
    "bitsandbytes.backends.cpu.ops": "bitsandbytes.register_kernels",
    "bitsandbytes.autograd._functions": "bitsandbytes.keep_8bit_shapes_static",
    "torchao.kernel.intmm": "torchao.multiply_int8_directly",
    "torchao.quantization.quant_api": "torchao.allow_float8_activations",
    "torchao.quantization.quantize_.workflows.int4.int4_tile_packed_to_4d_tensor": (
        "torchao.allow_packed_int4"
    ),
    "transformers.distributed.expert_parallel": "hugging_face.exchange_tokens_in_fixed_shapes",
    "torchtitan.models.common.token_dispatcher": "torchtitan.exchange_tokens_in_fixed_shapes",
    "torchtitan.distributed.utils": "torchtitan.supply_set_timeout",
    "torchtitan.experiments.graph_trainer.passes": "torchtitan.keep_passes_that_suit",
    "torchrec.distributed.batched_embedding_kernel": "torchrec.expose_the_tables",
    "fbgemm_gpu": "torchrec.register_jagged_ops",
    "torchvision.extension": "torchvision.autocast_to_float32",
    "torchrec.experimental.torch_tpu.modules.embedding_modules": "torchrec.look_up_without_kernels",
}


def _adapt(path: str, module: Any) -> None:
    name, function = path.split(".")
    getattr(importlib.import_module(f"{__name__}.{name}"), function)(module)


def _register(adapters: dict[str, str]) -> None:
    for module, path in adapters.items():
        after_import(module, functools.partial(_adapt, path))


@functools.cache
def register_early() -> None:
    _register(_EARLY_ADAPTERS)


def register() -> None:
    register_early()
    _register(_ADAPTERS)
