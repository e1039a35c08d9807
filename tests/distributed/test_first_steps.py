"""A step with compiled collectives starts in parts, and becomes one program once it recurs."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from torch_tpu import _core
from torch_tpu._reports._recompiles import RecompileWarning

pytestmark = [pytest.mark.slow, pytest.mark.needs("blocks")]

MAX_STEPS = 1000


def make_model(layers):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)) for _ in range(layers)))


def step_of(model, device, share=slice(None)):
    optimizer = torch.optim.SGD(model.parameters(), 1e-5)
    x = torch.randn(4, 8, generator=torch.Generator().manual_seed(1))[share]

    def step():
        optimizer.zero_grad()
        loss = (model(x.to(device)) - x.to(device)).square().mean()
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def start(strategy, layers):
    _core.call("tt_clear_programs")
    model = make_model(layers).to("tpu")
    if strategy == "ddp":
        model = DistributedDataParallel(model)
    else:
        for module in (*model, model):
            fully_shard(module)
    return step_of(model, "tpu", slice(dist.get_rank(), None, 2))


def text_of_first_step(strategy, layers):
    step = start(strategy, layers)
    torch.tpu.synchronize()
    with torch.tpu.capture() as programs, warnings.catch_warnings():
        warnings.simplefilter("error", RecompileWarning)
        step()
    return sum(map(len, {program.stablehlo() for program in programs}))


@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_more_layers_give_the_compiler_little_more_to_read(ranks, strategy):
    few, many = (
        ranks.run(2, text_of_first_step, strategy, layers, carrier="stablehlo")[0]
        for layers in (40, 160)
    )
    assert many < 1.5 * few


def train_until_whole(strategy, layers):
    step, losses, launches = start(strategy, layers), [], []
    while launches[-3:] != [1, 1, 1] and len(losses) < MAX_STEPS:
        torch.tpu.reset_stats()
        losses.append(step())
        launches.append(torch.tpu.stats()["launches"])
    return losses, launches


@pytest.mark.parametrize("strategy", ["ddp", pytest.param("fsdp2", marks=pytest.mark.long)])
def test_the_step_becomes_one_program_with_the_same_losses(ranks, strategy):
    (first, launches), (second, _) = ranks.run(
        2, train_until_whole, strategy, 32, carrier="stablehlo"
    )
    assert launches[3] > 1 and launches[-1] == 1
    step = step_of(make_model(32), "cpu")
    means = [(a + b) / 2 for a, b in zip(first, second, strict=True)]
    assert means == pytest.approx([step() for _ in means], rel=1e-4)


def collectives_of_each_program(layers, steps):
    step = start("fsdp2", layers)
    for number in range(steps):
        with torch.tpu.capture() as programs:
            # Other work comes before rank 0's first collective, and it is never the same.
            held = torch.ones(2).to("tpu")
            for _ in range(number if dist.get_rank() == 0 else 0):
                held = held.sin() if number % 2 else held.cos()
            step()
    return [program.stablehlo().count("all_gather") for program in programs]


@pytest.mark.long
def test_ranks_that_differ_earn_the_stretch_that_they_share(ranks):
    for counts in ranks.run(2, collectives_of_each_program, 16, 70, carrier="stablehlo"):
        assert max(counts) >= 16
