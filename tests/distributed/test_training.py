"""PyTorch's parallel strategies reach one process's losses, while rank 0 goes its own way."""

import itertools
import statistics

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from tests.distributed import training
from tests.distributed.ranks import CARRIERS

pytestmark = pytest.mark.slow

QUICK = {
    ("ddp", "llama", 2, "stablehlo", "eager"),
    ("fsdp2", "qwen", 2, "gloo", "eager"),
    ("tensor", "llama", 2, "gloo", "eager"),
    ("1f1b", "llama", 2, "gloo", "eager"),
}


def cases():
    for case in itertools.product(
        training.STRATEGIES, training.FAMILIES, (2, 3, 4), CARRIERS, ("eager", "compiled")
    ):
        strategy, family, size, carrier, form = case
        is_usual = (family, size) == ("llama", 4 if strategy == "2d" else 2)
        is_wanted = (carrier, form) == ("gloo", "eager") or is_usual
        if (strategy != "2d" or size == 4) and is_wanted:
            yield pytest.param(*case, marks=[] if case in QUICK else [pytest.mark.long])


def mean_losses(per_rank):
    steps = zip(*per_rank, strict=True)
    return [statistics.mean(loss for loss in step if loss is not None) for step in steps]


@pytest.mark.parametrize(("strategy", "family", "size", "carrier", "form"), list(cases()))
def test_strategy(ranks, strategy, family, size, carrier, form):
    results = ranks.run(size, training.train, strategy, family, form == "compiled", carrier=carrier)
    expected = training.single_process_losses(family, training.layers_for(strategy, size))
    assert expected[-1] < expected[1] - 0.2
    assert mean_losses(losses for losses, _ in results) == pytest.approx(expected, rel=1e-4)
    for _, stats in results:
        assert (stats["compiles"], stats["disk_hits"], stats["fallbacks"]) == (0, 0, {})


def train_on_earned_programs(strategy):
    with torch.tpu.full_compiles():
        return training.train(strategy, "llama", diverges=False)


@pytest.mark.parametrize("strategy", ["ddp", pytest.param("fsdp2", marks=pytest.mark.long)])
def test_a_step_is_one_program_where_ranks_agree(ranks, strategy):
    results = ranks.run(4, train_on_earned_programs, strategy, carrier="stablehlo")
    expected = training.single_process_losses("llama", 2)
    assert mean_losses(losses for losses, _ in results) == pytest.approx(expected, rel=1e-4)
    steady_steps = training.STEPS - training.WARM_STEPS
    for _, stats in results:  # transformers reads one value before the first layer
        assert stats["cuts"] == {"read": steady_steps, "step": steady_steps}
        assert stats["launches"] == 2 * steady_steps


def train_from(folder, first, last):
    trainer = training.fsdp2(training.make_model("qwen", 2).to("tpu"), False)
    if first:
        trainer.load(folder)
    losses = [trainer.step(step).item() for step in range(first, last)]
    if not first:
        checkpoint.async_save(trainer.state(), checkpoint_id=folder).result()
    return losses


@pytest.mark.long
def test_a_checkpoint_of_four_ranks_resumes_on_two(ranks, tmp_path):
    losses = mean_losses(ranks.run(4, train_from, tmp_path, 0, 3))
    losses += mean_losses(ranks.run(2, train_from, tmp_path, 3, training.STEPS))
    assert losses == pytest.approx(training.single_process_losses("qwen", 2), rel=1e-4)


def normalize_together():
    rank = dist.get_rank()
    x = torch.randn(5, 3, 2, generator=torch.Generator().manual_seed(0), requires_grad=True)
    plain = nn.BatchNorm1d(3)
    expected = plain(x)
    expected.pow(3).sum().backward()

    rows = slice(0, 2) if rank == 0 else slice(2, 5)
    synced = nn.SyncBatchNorm(3).to("tpu")
    part = x.detach()[rows].to("tpu").requires_grad_()
    actual = synced(part)
    actual.pow(3).sum().backward()
    torch.testing.assert_close(
        (actual.detach(), part.grad, synced.running_var),
        (expected.detach()[rows], x.grad[rows], plain.running_var),
        check_device=False,
    )


def test_sync_batch_norm(ranks, carrier):
    ranks.check(2, normalize_together, carrier=carrier)


def accumulate_hybrid_shards():
    torch.manual_seed(0)
    model, batches = nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 2)), torch.randn(3, 2, 6, 4)
    for batch in batches:
        model(batch).square().mean().backward()
    expected = [parameter.grad.clone() for parameter in model.parameters()]
    model.zero_grad()
    mesh = init_device_mesh("tpu", (1, 2), mesh_dim_names=("replicas", "shards"))
    fully_shard(model.to("tpu"), mesh=mesh)
    for index, batch in enumerate(batches, 1):
        model.set_requires_all_reduce(index == len(batches))
        model(batch[dist.get_rank()].to("tpu")).square().mean().backward()
    found = [parameter.grad.full_tensor().cpu() for parameter in model.parameters()]
    torch.testing.assert_close(found, expected)


def test_hybrid_shards_accumulate_between_all_reduces(ranks, carrier):
    ranks.check(2, accumulate_hybrid_shards, carrier=carrier)
