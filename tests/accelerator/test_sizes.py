"""The sizes for an accelerator cannot run here, so they are weighed on the meta device."""

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import masking_utils

from bench import models, workloads
from bench.accelerator import sizes

pytestmark = pytest.mark.not_strict


class Scales(TorchDispatchMode):
    """The most bytes that were alive at once, and the most elements in one tensor."""

    def __init__(self):
        super().__init__()
        self.alive, self.most_bytes, self.most_elements = {}, 0, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten._grouped_mm.default:  # on the meta device it takes only bfloat16
            results = op(args[0].bfloat16(), args[1].bfloat16(), *args[2:]).to(args[0].dtype)
        else:
            results = op(*args, **(kwargs or {}))
        self.alive = {key: size for key, size in self.alive.items() if not key.expired()}
        for tensor in filter(torch.is_tensor, tree_leaves(results)):
            storage = tensor.untyped_storage()
            self.alive[StorageWeakRef(storage)] = storage.nbytes()
            self.most_elements = max(self.most_elements, tensor.numel())
        self.most_bytes = max(self.most_bytes, sum(self.alive.values()))
        return results


def take_steps(workload):
    if isinstance(workload.model, models.Decoder):
        workload.model.start()
    if not workload.optimizer:
        with torch.no_grad():
            workload.model(*workload.batch)
        return
    optimizer = workloads.OPTIMIZERS[workload.optimizer](workload.model)
    for _ in range(2):  # the second has the optimizer's state
        optimizer.zero_grad()
        workload.model(*workload.batch).backward()
        optimizer.step()


@pytest.mark.slow
@pytest.mark.parametrize(
    "gibibytes", [*(pytest.param(x, marks=pytest.mark.long) for x in (15.7, 39.4)), 79.2]
)
@pytest.mark.parametrize("name", [x for x in sizes.WORKLOADS if x not in sizes.UNSCALED])
def test_a_workload_fills_a_device_and_leaves_room(name, gibibytes, monkeypatch):
    monkeypatch.setattr(masking_utils, "is_tracing", lambda *_: True)  # or it reads the mask
    # XLA stores attention's scores, as PyTorch's plain form does.
    with torch.device("meta"), sdpa_kernel(SDPBackend.MATH), Scales() as scales:
        take_steps(workloads.build(name, **sizes.filling(name, gibibytes)))
    assert 1 / 6 < scales.most_bytes / 2**30 / gibibytes < 1 / 2
    assert scales.most_elements < 2**31


def test_sizes_stop_at_16_and_80_gibibytes():
    assert sizes.filling("llama", 0) == sizes.filling("llama", 16)
    assert sizes.filling("llama", 139) == sizes.filling("llama", 79.2) != sizes.filling("llama", 64)


def test_each_workload_is_in_one_part():
    in_parts = [name for part in sizes.PARTS.values() for name in part]
    assert sorted(in_parts) == sorted(sizes.WORKLOADS) == sorted(workloads.WORKLOADS)
