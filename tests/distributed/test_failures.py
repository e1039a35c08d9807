"""Ranks that differ, disagree or die get right results or a clear error, and never hang."""

import os
import signal
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from tests.distributed.ranks import DIED

pytestmark = pytest.mark.not_strict


def filled(value, *shape):
    return torch.full(shape or (3,), float(value)).to("tpu")


def error_of(function):
    with pytest.raises((RuntimeError, ValueError, TypeError)) as caught:
        function()
        torch.tpu.synchronize()
    return str(caught.value)


def disagree():
    rank = dist.get_rank()
    is_odd = rank == 1
    message = error_of(lambda: dist.all_reduce(filled(1, 4 if is_odd else 3)))
    assert "ranks 0, 2: all_reduce of Float[3] with SUM" in message
    assert "rank 1: all_reduce of Float[4] with SUM" in message
    message = error_of(
        lambda: dist.broadcast(filled(1), 0) if is_odd else dist.all_reduce(filled(1))
    )
    assert "rank 1: broadcast from rank 0 of Float[3]" in message
    assert "rank 2: broadcast from rank 2" in error_of(lambda: dist.broadcast(filled(1), rank))
    message = error_of(lambda: dist.all_reduce(filled(1, 0 if is_odd else 3)))
    assert "rank 1: all_reduce of Float[0]" in message
    message = error_of(lambda: dist.barrier() if is_odd else dist.all_reduce(filled(1)))
    assert "rank 1: barrier" in message
    sent = [1, 1, 1 + is_odd]
    message = error_of(
        lambda: dist.all_to_all_single(filled(0), filled(1, sum(sent)), [1] * 3, sent)
    )
    assert "rank 1 sends 2 elements to rank 2, which expects 1" in message

    assert "9 Float" in error_of(lambda: dist.all_gather_into_tensor(filled(0, 8), filled(1)))
    assert "BXOR" in error_of(lambda: dist.all_reduce(filled(1), dist.ReduceOp.BXOR))

    if is_odd:
        message = error_of(lambda: dist.recv(filled(0, 2), 0))
        assert "5 Float" in message and "2 Float" in message and "rank 0" in message
    elif rank == 0 and os.environ["TORCH_TPU_COLLECTIVES"] == "gloo":
        dist.send(filled(1, 5), 1)
    elif rank == 0:
        assert "rank 1: a message of 2" in error_of(lambda: dist.send(filled(1, 5), 1))

    dist.all_reduce(x := filled(rank))
    assert x.tolist() == [3] * 3


def test_mismatches_are_named_and_the_group_goes_on(ranks, carrier):
    ranks.check(3, disagree, carrier=carrier)


def keep_different_results():
    rank = dist.get_rank()
    totals = [filled(1), filled(10)]
    for total in totals:
        dist.all_reduce(total)
    kept = totals[rank] + 1
    del totals, total
    assert kept.tolist() == [(3, 21)[rank]] * 3


def test_ranks_that_drop_different_collectives_are_not_fused(ranks):
    ranks.check(2, keep_different_results, carrier="stablehlo")


def block_elsewhere():
    gloo = dist.new_group(backend="gloo")
    dist.all_reduce(x := filled(1))
    if dist.get_rank() == 0:
        assert x.tolist() == [2] * 3
    dist.barrier(gloo)


def test_a_rank_that_blocks_elsewhere_still_serves_its_peers(ranks, carrier):
    ranks.check(2, block_elsewhere, carrier=carrier)


def launches_on_a_mesh():
    mesh = init_device_mesh("tpu", (2, 2))
    rank = dist.get_rank()

    def step(x):
        for group in (mesh.get_group(0), mesh.get_group(1), None):
            dist.all_reduce(x := x + 1, group=group)
        return x

    counts = []
    for function in (step, torch.tpu.distributed.spmd_safe(step)):
        with torch.tpu.capture() as programs:
            total = function(filled(rank))
        assert total.tolist() == [52] * 3
        counts.append(len(programs))
    assert "[[0, 2], [1, 3]]" in programs[0].stablehlo()
    return counts


def test_a_promise_joins_groups_in_one_program(ranks):
    for separate, promised in ranks.run(4, launches_on_a_mesh, carrier="stablehlo"):
        assert separate >= 3
        assert promised == 1


def lose_rank_one():
    dist.barrier()
    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    return error_of(lambda: dist.all_reduce(filled(1)))


def test_a_killed_rank_is_named(ranks, carrier):
    first, second = ranks.run(2, lose_rank_one, carrier=carrier)
    assert "no answer from rank 1 for all_reduce" in first
    assert second == DIED


def stall_rank_one():
    gloo = dist.new_group(backend="gloo")
    dist.group.WORLD.set_timeout(timedelta(seconds=1))
    if dist.get_rank() == 0:
        assert "no answer from rank 1" in error_of(lambda: dist.all_reduce(filled(1)))
    dist.barrier(gloo)


def test_a_rank_that_never_calls_times_out(ranks, carrier):
    ranks.check(2, stall_rank_one, carrier=carrier)
