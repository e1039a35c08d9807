"""The programs of distributed training, compiled for TPU slices with libtpu."""

import json
import re

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import parallel
from torch.nn.parallel import DistributedDataParallel

from torch_tpu.tpu.distributed import _backend, _mesh, rehearse, spmd_safe
from torch_tpu.tpu.programs import compile_text_for

pytestmark = pytest.mark.not_strict

SLICES = [("v6e-8", 8), pytest.param("v5e-256", 256, marks=pytest.mark.long)]
WIDTH, ROWS = 1024, 256


def make_model(blocks=3):
    with torch.device("tpu"):
        layers = (
            (nn.Linear(WIDTH, WIDTH, False, dtype=torch.bfloat16), nn.ReLU())
            for _ in range(2 * blocks)
        )
        return nn.Sequential(*(nn.Sequential(*next(layers), *next(layers)) for _ in range(blocks)))


def shard(model, mesh=None):
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return model


def split(model, mesh=None):
    mesh = mesh or init_device_mesh("tpu", (dist.get_world_size(),))
    plan = {"*.0": parallel.ColwiseParallel(), "*.2": parallel.RowwiseParallel()}
    return parallel.parallelize_module(model, mesh, plan)


def steady_programs(model, wrap=lambda step: step):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    x = torch.ones(ROWS, WIDTH, dtype=torch.bfloat16).to("tpu")

    @wrap
    def step():
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    step()
    with torch.tpu.capture() as programs:
        step()
    return programs


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "target", "size"),
    [
        (shard, "v6e-8", 8),
        pytest.param(shard, "v5e-256", 256, marks=pytest.mark.long),
        pytest.param(DistributedDataParallel, "v6e-8", 8, marks=pytest.mark.long),
    ],
)
@pytest.mark.libtpu
def test_data_parallel_steps_overlap_their_collectives(strategy, target, size):
    with rehearse(size):
        (program,) = steady_programs(strategy(make_model()))
    estimate = program.compile_for(target)
    assert 0 < estimate.overlapped_collectives <= estimate.collectives
    assert estimate.estimated_seconds is None


@pytest.mark.long
@pytest.mark.parametrize(("target", "size"), SLICES)
@pytest.mark.libtpu
def test_tensor_parallel_and_mesh_steps_compile(target, size):
    with rehearse(size, rank=size - 1):
        (alone,) = steady_programs(split(make_model()))
        mesh = init_device_mesh("tpu", (size // 4, 4), mesh_dim_names=("dp", "tp"))
        (both,) = steady_programs(shard(split(make_model(), mesh["tp"]), mesh["dp"]), spmd_safe)
    for program in (alone, both):
        assert f"num_replicas = {size} " in program.stablehlo(target)
        assert program.compile_for(target).collectives > 0


def test_fsdp_gathers_again_for_backward_and_a_subgroup_is_written_for_the_world():
    with rehearse(8, rank=3):
        mesh = init_device_mesh("tpu", (4, 2), mesh_dim_names=("dp", "other"))
        (program,) = steady_programs(shard(make_model(), mesh["dp"]))
    text = program.stablehlo("v6e-8")
    shards = re.findall(r'all_gather"\((.*?)\)', text)
    assert len(shards) == len(set(shards)) == 2 * 6 - 1  # the first weight passes no gradient on
    assert f"-> tensor<{WIDTH}x{WIDTH}xbf16> // collective" in text  # and never packed
    assert "replica_groups = dense<[[0, 2, 4, 6], [1, 3, 5, 7]]>" in text


def places_on_hosts_of_four():
    """A slice of 4 x 4 chips, whose ranks go through one host of 2 x 2 after another."""
    return [
        (rank // 4 % 2 * 2 + rank % 2, rank // 8 * 2 + rank // 2 % 2, 0, 0) for rank in range(16)
    ]


def scattered_places():
    order = torch.randperm(16, generator=torch.Generator().manual_seed(0))
    return [places_on_hosts_of_four()[index] for index in order]


def groups_in(text):
    lists = re.findall(r"replica_groups = dense<(.*?)>", text)
    return [sorted(map(sorted, json.loads(groups))) for groups in lists]


@pytest.mark.parametrize("places", [places_on_hosts_of_four(), scattered_places()])
def test_a_mesh_of_any_layout_is_one_program_that_is_the_same_on_all_ranks(places, monkeypatch):
    devices = [_backend.RankDevice(*each) for each in enumerate(places)]
    monkeypatch.setattr(_backend, "rank_devices", lambda: devices)

    @spmd_safe
    def program_text(mesh):
        with torch.tpu.capture() as programs:
            dist.all_reduce(x := torch.ones(2).to("tpu"), group=mesh.get_group(0))
            dist.all_reduce(x, group=mesh.get_group(1))
        (program,) = programs
        return program.stablehlo("v5e-16")

    texts = set()
    for rank in (0, 6, 13):
        with rehearse(16, rank):
            ranks = _mesh.topology_aware_mesh((4, 4))
            texts.add(program_text(DeviceMesh("tpu", ranks)))
    (text,) = texts
    assert "num_replicas = 16 " in text
    assert groups_in(text) == [sorted(map(sorted, axis.tolist())) for axis in (ranks.T, ranks)]


@pytest.mark.parametrize(
    ("members", "groups"),
    [
        ([0, 1, 4, 5], [[0, 1, 4, 5], [2, 3, 6, 7]]),
        ([1, 4], [[0, 2], [1, 4], [3, 5], [6, 7]]),
        ([1, 2, 4], [[0, 1, 2]]),  # no world of 8 splits in threes
    ],
)
def test_any_group_that_divides_the_world_is_written_for_the_world(members, groups):
    with rehearse(8, rank=4), torch.tpu.capture() as programs:
        dist.all_reduce(torch.ones(2).to("tpu"), group=dist.new_group(members))
    assert groups_in(programs[0].stablehlo("v5e-8")) == [groups]


@pytest.mark.long
@pytest.mark.libtpu
def test_sharded_memory_falls_with_the_world_size():
    def estimate(size, target):
        with rehearse(size):
            (program,) = steady_programs(shard(make_model()))
        return program.compile_for(target)

    few, more, many = estimate(4, "v5e-4"), estimate(16, "v5e-16"), estimate(256, "v5e-256")
    assert few.peak_bytes > more.peak_bytes > many.peak_bytes
    assert few.output_bytes == pytest.approx(4 * more.output_bytes, rel=0.05)


def every_form(dtype):
    size = dist.get_world_size()
    x = torch.ones(2 * size, 4, dtype=dtype).to("tpu")
    ops = [dist.ReduceOp.SUM, dist.ReduceOp.PRODUCT, dist.ReduceOp.MIN, dist.ReduceOp.MAX]
    results = []
    for op in ops + [dist.ReduceOp.BXOR] * (not dtype.is_floating_point):
        dist.all_reduce(total := x.clone(), op)
        dist.reduce_scatter_tensor(part := x.new_empty(2, 4), x, op)
        results += [total, part]
    dist.all_gather_into_tensor(joined := x.new_empty(2 * size * size, 4), x)
    dist.all_to_all_single(swapped := torch.empty_like(x), x)
    dist.broadcast(x, 1)
    return [*results, joined, swapped, x]


@pytest.mark.long
@pytest.mark.parametrize("target", ["v6e-8", "v5e-8", "v5p-16", "tpu7x-8", "v4-16"])
@pytest.mark.libtpu
def test_every_collective_compiles(target):
    dtypes = (torch.bfloat16, torch.float64, torch.int64, torch.bool, torch.float8_e4m3fn)
    with rehearse(8), torch.tpu.capture() as programs:
        results = [every_form(dtype) for dtype in dtypes]
    assert len(results) == len(dtypes)
    (program,) = programs
    assert program.compile_for(target).collectives > 0


@pytest.mark.libtpu
def test_a_program_for_more_ranks_than_devices_is_refused():
    with rehearse(8), torch.tpu.capture() as programs:
        dist.all_reduce(torch.ones(2).to("tpu"))
    with pytest.raises(ValueError, match="for 8 ranks, and v6e-4 has 4 devices"):
        programs[0].compile_for("v6e-4")


def pipeline_texts(target):
    rank, size = dist.get_rank(), dist.get_world_size()
    stage = pipelining.PipelineStage(nn.Linear(8, 8).to("tpu"), rank, size, torch.device("tpu"))
    schedule = pipelining.Schedule1F1B(stage, size, loss_fn=nn.functional.mse_loss)
    x = torch.ones(2 * size, 8).to("tpu")
    for _ in range(2):
        with torch.tpu.capture() as programs:
            schedule.step(*[x][: rank == 0], target=x if rank == size - 1 else None)
    return [program.stablehlo(target) for program in programs]


@pytest.mark.long
@pytest.mark.parametrize(("target", "size"), SLICES)
def test_pipeline_programs_compile(ranks, target, size):
    """Stages tell each other their shapes, so only their messages can be rehearsed at full size."""
    texts = set().union(*ranks.run(3, pipeline_texts, target))
    stages = {text for text in texts if "collective_permute" not in text}
    pairs = set(re.findall(r"pairs = dense<\[\[(\d), (\d)", "".join(texts)))
    assert sorted(map("".join, pairs)) == ["01", "10", "12", "21"]
    with rehearse(size, rank=2), torch.tpu.capture() as programs:
        dist.recv(x := torch.empty(2, 8, device="tpu"), 1)
        dist.send(x.cos(), 3)
    messages = {program.stablehlo(target) for program in programs}
    for pair in ("[[1, 2]]", "[[2, 3]]"):
        assert any(f"source_target_pairs = dense<{pair}>" in text for text in messages)
    for text in stages | messages:
        assert compile_text_for(text, target).collectives == ("collective_permute" in text)


def texts_while_rank_zero_reads(target):
    with torch.tpu.capture() as programs:
        dist.all_reduce(total := torch.ones(8, 8).to("tpu") * 2)
        if dist.get_rank() == 0:
            total.sum().item()
        dist.all_reduce(total := total.cos())
    return [program.stablehlo(target) for program in programs]


@pytest.mark.long
@pytest.mark.parametrize(("target", "size"), SLICES)
def test_the_programs_of_divergent_ranks_compile(ranks, target, size):
    per_rank = ranks.run(4, texts_while_rank_zero_reads, target, carrier="stablehlo")
    shared = [[text for text in texts if "num_replicas" in text] for texts in per_rank]
    assert len(shared[0]) == 2 and shared == shared[:1] * 4
    # Such collectives run alone, as all do in Strict, which needs no second process.
    with rehearse(size), torch.tpu.set_eager_mode("strict"):
        alone = texts_while_rank_zero_reads(target)
    own = {text for texts in per_rank for text in texts if text not in shared[0]}
    for text in own | set(alone):
        assert compile_text_for(text, target).collectives == ("num_replicas" in text)
