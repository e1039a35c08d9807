"""Runs titan_twins.py on two layers of 32 experts, and on the same batches for any number of ranks.

Takes a family of TorchTitan's models, and then its trainer's options. Also prints, for each step,
how often the host read a pending value during the forward and backward passes.
"""

import dataclasses
import importlib
import json
import runpy
import sys
import types
from pathlib import Path

import torch

EXPERTS, CHOSEN, LAYERS, BATCH, LENGTH = 32, 2, 2, 4, 128
CONFIGS = {
    "qwen3": "qwen3_moe_debug",
    "deepseek_v3": "deepseek_v3_debugmodel",
    "gpt_oss": "gpt_oss_debugmodel_flex",
}
family, *options = sys.argv[1:]
reads = []


def resize(config):
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if dataclasses.is_dataclass(value):
            resize(value)
    sizes = {"num_experts": EXPERTS, "top_k": CHOSEN}
    if hasattr(config, "num_experts"):
        sizes["hidden_dim"] = 64
    for name, size in sizes.items():
        if hasattr(config, name):
            setattr(config, name, size)
    if hasattr(config, "score_func"):
        config.gate.out_features = EXPERTS


def count_reads():
    return torch.tpu.stats()["cuts"].get("read", 0) if hasattr(torch, "tpu") else 0


def batches(trainer, _loader):
    dims = trainer.parallel_dims
    mesh = dims.get_mesh("batch") if dims.dp_enabled else None
    part, parts = (mesh.get_local_rank(), mesh.size()) if mesh else (0, 1)
    generator = torch.Generator().manual_seed(0)
    while True:
        starts = torch.randint(100, (BATCH, 1), generator=generator)
        ids = (5 + starts + torch.arange(LENGTH + 1)).chunk(parts)[part]
        positions = torch.arange(LENGTH).repeat(len(ids), 1)
        trainer.metrics_processor.data_loading_times.append(0.0)
        yield {"input": ids[:, :-1].clone(), "positions": positions}, ids[:, 1:].clone()


def small():
    from torchtitan.trainer import Trainer

    passes = Trainer.forward_backward_step

    def counted_passes(*args, **kwargs):
        before = count_reads()
        loss = passes(*args, **kwargs)
        reads.append(count_reads() - before)
        return loss

    Trainer.forward_backward_step, Trainer.batch_generator = counted_passes, batches
    registry = importlib.import_module(f"torchtitan.models.{family}.config_registry")
    config = getattr(registry, CONFIGS[family])()
    model = config.model_spec.model
    model.layers = model.layers[-LAYERS:]
    for layer in model.layers:
        resize(layer.moe)
    return config


sys.modules["few_layers"] = types.ModuleType("few_layers")
sys.modules["few_layers"].small = small
sys.argv[1:] = ["--module", "few_layers", "--config", "small", *options]
runpy.run_path(str(Path(__file__).with_name("titan_twins.py")), run_name="__main__")
print(json.dumps({"device": family, "reads": reads}))
