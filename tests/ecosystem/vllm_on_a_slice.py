"""Records vLLM's steps for a model of Llama 3 8B's shape, with no data, as one rank of a v6e-4, and
prints what the TPU compiler says of them."""

import json
import sys
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from vllm import EngineArgs
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.distributed.device_communicators import shm_broadcast

from torch_tpu.tpu.distributed import rehearse
from torchtpu._serving import steps
from torchtpu._trial.inside import shapes_alone
from torchtpu_vllm._worker import Worker

PAGES = 32768
SIZES = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}

transformers.LlamaConfig(architectures=["LlamaForCausalLM"], **SIZES).save_pretrained(sys.argv[1])
limits = {"max_num_seqs": 64, "max_num_batched_tokens": 2048, "tensor_parallel_size": 4}
arguments = EngineArgs(
    sys.argv[1], skip_tokenizer_init=True, load_format="dummy", dtype="bfloat16", **limits
)
config, new_group = arguments.create_engine_config(), dist.new_group
steps.prepare_worker(0, 4)
torch.tpu.init()
shapes_alone.drop_data()
with (
    rehearse(4),
    set_current_vllm_config(config),
    torch.no_grad(),
    # These would wait for the other ranks.
    mock.patch.object(dist, "new_group", lambda ranks, **_: new_group(ranks)),
    mock.patch.object(parallel_state, "_node_count", lambda _: 1),
    mock.patch.object(shm_broadcast.MessageQueue, "create_from_process_group"),
):
    worker = Worker(config, 0, 0, "env://")
    worker.init_device()
    worker.load_model()
    worker.create_caches(PAGES)
    report = {"held": torch.tpu.memory_allocated(), "cache": PAGES * 16 * 2 * 128 * 2}
    for name, tokens in (("decode", 16), ("prefill", 2048)):
        with torch.tpu.capture() as programs:
            worker.model_runner.stepper.rehearse(tokens, 16)
        estimates = [program.compile_for("v6e-4") for program in programs]
        report[name] = max(each.peak_bytes - each.argument_bytes for each in estimates)
        report["memory"], report["collectives"] = (
            estimates[0].memory_bytes,
            sum(x.collectives for x in estimates),
        )
print(json.dumps({"device": "v6e-4", **report}))
