"""Runs the TorchTitan example from fixed weights, on the device or, with no device loaded, the CPU.

TorchTitan does not train on the CPU by itself: it asks its device for statistics, and PyTorch's
FlexAttention has no backward there. This supplies both, the attention as a dense masked one.
"""

import json
import operator
import runpy
import types
from pathlib import Path

import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.attention import flex_attention as flex

ON_CPU = not hasattr(torch, "tpu")
if ON_CPU:
    torch._utils._get_available_device_type = lambda: "cpu"
    vars(torch.cpu).update(
        get_device_name=lambda _: "CPU",
        get_device_properties=lambda _: types.SimpleNamespace(total_memory=1 << 33),
        reset_peak_memory_stats=lambda: None,
        empty_cache=lambda: None,
        memory_stats=lambda _: {},
        current_device=lambda: 0,
    )
    torch.distributed.set_timeout = lambda *_: None

from torchtitan.models.common.attention import FlexAttention  # noqa: E402
from torchtitan.trainer import Trainer  # noqa: E402


def attend_densely(q, k, v, *, block_mask, scale, enable_gqa, **_):
    mask = flex.create_mask(block_mask.mask_mod, len(q), 1, q.size(2), k.size(2), "cpu")
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(q, k, v, mask, scale=scale, enable_gqa=enable_gqa), None


@torch.no_grad()
def fix_weights(model):
    generator = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        if weight.dim() > 1:
            drawn = (torch.randn(weight.shape, generator=generator) / 20).to(weight.device)
            if isinstance(weight, DTensor):
                drawn = distribute_tensor(drawn, weight.device_mesh, weight.placements)
            weight.copy_(drawn)


def count_fenced_gathers(trainer):
    """In GraphTrainer's step: those that follow a barrier, and so cannot merge with another."""
    step = getattr(trainer, "_traced_step", None)
    fenced = set()
    for node in step.gm.graph.nodes if step else ():
        is_repeated = node.name.endswith("_recomputed") or node.target is operator.getitem
        if "barrier" in node.name or (is_repeated and fenced & set(node.all_input_nodes)):
            fenced.add(node)
    return sum("all_gather" in node.name for node in fenced)


def train_and_report(self, train=Trainer.train):
    losses, compiles, log = [], [], self.metrics_processor.log

    def note(step, loss, *others, **named):
        losses.append(float(loss))
        compiles.append(0 if ON_CPU else torch.tpu.stats()["compiles"])
        log(step, loss, *others, **named)

    self.metrics_processor.log = note
    fix_weights(*self.model_parts)
    for module in self.model_parts[0].modules():
        if ON_CPU and isinstance(module, FSDPModule):
            module.set_force_sum_reduction_for_comms(True)  # Gloo has no PREMUL_SUM
    train(self)
    report = {"losses": losses, "compiles": compiles, "fenced_gathers": count_fenced_gathers(self)}
    print(json.dumps(report))


if ON_CPU:
    FlexAttention._compiled_flex_attn = attend_densely
Trainer.train = train_and_report
runpy.run_path(
    str(Path(__file__).parents[2] / "examples/ecosystem/torchtitan_debug.py"), run_name="__main__"
)
