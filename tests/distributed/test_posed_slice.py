"""Collectives as a TPU slice runs them: compiled for the whole world, and launched by each rank on
its own device. The strict plugin poses as the chips."""

import contextlib
import functools
import os
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from tests.distributed import test_collectives, training
from tests.distributed.ranks import Ranks
from tests.distributed.test_training import mean_losses
from tests.posing import controls, leave_room_for, posing_as
from torch_tpu.tpu.distributed import _backend, spmd_safe, topology_aware_mesh


def start_slice(folder, chip, size, own_settings=lambda rank: {}):
    (links := folder / "links").mkdir()
    shared = posing_as(chip) | {"WORLD_SIZE": str(size), "STRICT_PLUGIN_LINKS": str(links)}
    return Ranks(
        folder, folder / "cache", lambda rank: shared | {"RANK": str(rank)} | own_settings(rank)
    )


@pytest.fixture(scope="module")
def run_on_four(tmp_path_factory):
    chip = os.environ.get("STRICT_PLUGIN_CHIP") or "tpu7x"
    ranks = start_slice(tmp_path_factory.mktemp("slice"), chip, 4)
    yield functools.partial(ranks.run, 4, carrier="auto")
    ranks.stop()


@pytest.mark.parametrize(
    "members", [[[0, 3], [1, 2]], pytest.param([[0, 1, 2, 3]], marks=pytest.mark.long)]
)
def test_collectives_and_messages_give_gloos_results(run_on_four, members):
    assert run_on_four(test_collectives.compare_with_gloo, members) == [None] * 4


def sums_on_a_mesh():
    ranks = topology_aware_mesh((2, 2))
    mesh = DeviceMesh("tpu", ranks)

    @spmd_safe
    def add_up():
        sums = [torch.full((2,), 2.0 ** dist.get_rank()).to("tpu") for _ in range(2)]
        with torch.tpu.capture() as programs:
            for axis, total in enumerate(sums):
                dist.all_reduce(total, group=mesh.get_group(axis))
        return len(programs), [total[0].item() for total in sums]

    return ranks.tolist(), *add_up()


def test_a_mesh_that_follows_the_chips_runs_as_one_program(run_on_four):
    for rank, (ranks, programs, sums) in enumerate(run_on_four(sums_on_a_mesh)):
        ranks = torch.tensor(ranks)
        row, column = (ranks == rank).nonzero()[0]
        assert programs == 1 and ranks.flatten().tolist() != [0, 1, 2, 3]
        assert sums == [(2 ** ranks[:, column]).sum(), (2 ** ranks[row]).sum()]


@pytest.mark.long
@pytest.mark.parametrize("strategy", ["ddp", "fsdp2", "2d", "1f1b"])
def test_training_gives_one_processs_losses(run_on_four, strategy):
    per_rank = run_on_four(training.train, strategy, "llama", False)
    losses = mean_losses(losses for losses, _ in per_rank)
    assert losses == pytest.approx(
        training.single_process_losses("llama", training.layers_for(strategy, 4)), rel=1e-4
    )


def lose_a_peer_after_agreeing():
    group = dist.new_group([0, 1], timedelta(seconds=3))
    x = torch.ones(2).to("tpu")
    dist.barrier()
    if dist.get_rank() == 1:
        controls().strict_plugin_fail_call(1, b"execute")
    dist.all_reduce(x, group=group)
    errors, start = [], time.monotonic()
    for wait in (x.cpu, torch.tpu.synchronize)[: 2 - dist.get_rank()]:
        with pytest.raises(RuntimeError) as raised:
            wait()
        errors.append(str(raised.value))
    return errors, time.monotonic() - start


@pytest.mark.not_strict
def test_a_rank_whose_peer_fails_after_agreeing_raises_at_the_groups_timeout(tmp_path):
    ranks = start_slice(tmp_path, "v6e", 2, lambda rank: {"STRICT_PLUGIN_PEER_MILLISECONDS": "50"})
    (waiter, seconds), (failer, _) = ranks.run(2, lose_a_peer_after_agreeing, carrier="auto")
    ranks.stop()
    assert "timed out after 3.0 s" in waiter[0] and seconds >= 3
    assert "timed out" in waiter[1] and "injected failure" in failer[0]


def run_out_of_memory_on_rank_one():
    group = dist.new_group([0, 1], timedelta(seconds=2))
    first, second = torch.ones(3).to("tpu"), torch.full((3,), 100.0).to("tpu")
    dist.barrier()
    if dist.get_rank() == 1:
        leave_room_for(2**20)
        first = first.repeat(2**18).sort().values[-3:].clone()
    for each in (first, second):
        dist.all_reduce(each, group=group)
    try:
        return first.tolist()
    except RuntimeError as error:
        return str(error)
    finally:
        with contextlib.suppress(RuntimeError):  # the second has no partner either
            torch.tpu.synchronize()


@pytest.mark.not_strict
def test_a_later_collective_never_stands_in_for_one_that_was_lost(tmp_path):
    ranks = start_slice(tmp_path, "v6e", 2, lambda rank: {"STRICT_PLUGIN_PEER_MILLISECONDS": "999"})
    waiter, failer = ranks.run(2, run_out_of_memory_on_rank_one, carrier="auto")
    ranks.stop()
    assert "out of memory" in failer and "timed out" in waiter


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"STRICT_PLUGIN_DEVICE_ID": "0"}, "Ranks 0 and 1 both have device 0"),
        ({"WORLD_SIZE": "1"}, "has 2 ranks, but libtpu gave rank 0 a slice of 1 device"),
    ],
)
@pytest.mark.not_strict
def test_a_wrong_launch_fails_at_set_up(tmp_path, settings, message):
    ranks = start_slice(tmp_path, "v6e", 2, lambda rank: settings)
    with pytest.raises(AssertionError, match=message):
        ranks.run(2, _backend.compiles_collectives, carrier="auto")
