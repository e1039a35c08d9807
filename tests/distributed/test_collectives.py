"""Each collective against Gloo on the CPU: carried by Gloo, and as StableHLO on CPU devices."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import ReduceOp

pytestmark = pytest.mark.not_strict


def numbers(rank, *shape, dtype=torch.float32):
    """Small and whole, so that sums and products are exact in any order."""
    generator = torch.Generator().manual_seed(rank)
    values = torch.randint(0 if dtype == torch.bool else 1, 4, shape, generator=generator)
    return (values * (1 + 2j) if dtype.is_complex else values).to(dtype)


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)


def everything(device, group):
    """Yields the name and the result of each call."""
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    root = dist.get_global_rank(group, 1)

    def mine(*shape, dtype=torch.float32):
        return numbers(rank, *shape, dtype=dtype).to(device)

    def room(*shape):
        return torch.empty(shape, device=device)

    for op in (ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX):
        dist.all_reduce(x := mine(2, 3), op, group)
        yield f"all_reduce {op}", x
    for op in (ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR):
        dist.all_reduce(x := mine(5, dtype=torch.int32), op, group)
        yield f"all_reduce {op}", x
    for dtype in (torch.bfloat16, torch.int64, torch.float64, torch.complex64, torch.uint8):
        dist.all_reduce(x := mine(3, dtype=dtype), group=group)
        dist.broadcast(y := mine(3, dtype=dtype), root, group)
        yield f"all_reduce and broadcast {dtype}", (x, y)
    dist.all_reduce(x := mine(), group=group)
    dist.all_reduce(y := mine(0, 3), group=group)
    yield "scalar and empty", (x, y)
    dist.all_reduce((x := mine(4, 3))[1:3], group=group, async_op=True).wait()
    yield "part of a tensor", x
    dist.reduce(x := mine(2, 3), root, group=group)
    yield "reduce", x if rank == 1 else None

    dist.all_gather(parts := [room(2, 3) for _ in range(size)], mine(2, 3), group)
    yield "all_gather", parts
    dist.all_gather_into_tensor(x := room(2 * size, 3), mine(2, 3), group)
    yield "all_gather_into_tensor", x
    parts = [room(2, 3) for _ in range(size)] if rank == 1 else None
    dist.gather(mine(2, 3), parts, root, group)
    yield "gather", parts
    dist.scatter(x := room(3), list(mine(size, 3)) if rank == 1 else None, root, group)
    yield "scatter", x
    dist.reduce_scatter_tensor(x := room(2, 3), mine(2 * size, 3), group=group)
    yield "reduce_scatter_tensor", x
    dist.reduce_scatter(x := room(3), list(mine(size, 3)), ReduceOp.MAX, group)
    yield "reduce_scatter", x
    dist.all_to_all_single(x := room(2 * size, 3), mine(2 * size, 3), group=group)
    yield "all_to_all_single", x
    sent = [(rank + 2 * peer) % 3 for peer in range(size)]
    taken = [(peer + 2 * rank) % 3 for peer in range(size)]
    dist.all_to_all_single(x := room(sum(taken), 2), mine(sum(sent), 2), taken, sent, group)
    yield "uneven all_to_all_single", x

    # Too large to travel with the comparison of the calls.
    dist.all_reduce(x := mine(size, 40_000), group=group)
    dist.broadcast(y := mine(size, 40_000), root, group)
    dist.all_gather_into_tensor(z := room(size, 40_000), mine(1, 40_000), group)
    dist.all_to_all_single(w := room(size, 40_000), mine(size, 40_000), group=group)
    yield "large", (x, y, z, w)

    ring = [
        dist.P2POp(dist.irecv, (x := mine(2, 3))[0], group=group, group_peer=(rank - 1) % size),
        dist.P2POp(dist.isend, mine(3), group=group, group_peer=(rank + 1) % size),
    ]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    yield "ring", x
    x = mine(4, dtype=torch.int64)
    if rank == 0:
        dist.send(x, group=group, group_dst=1)
    elif rank == 1:
        dist.recv(x, group=group, group_src=0)
    yield "send", x

    yield "functional all_reduce", functional.all_reduce(mine(2, 3), "sum", group) + 0
    yield "functional all_gather", functional.all_gather_tensor(mine(2, 3), 1, group) + 0
    yield "functional scatter", functional.reduce_scatter_tensor(mine(size), "sum", 0, group) + 0
    totals = functional.all_reduce_coalesced([mine(2, 3), mine(3)], "sum", group)
    yield "coalesced", [total + 0 for total in totals]
    dist.barrier(group)


def compare_with_gloo(members):
    own = next(ranks for ranks in members if dist.get_rank() in ranks)
    groups = {
        (backend, tuple(ranks)): dist.new_group(ranks, backend=backend)
        for backend in ("gloo", "tpu_dist")
        for ranks in members
    }
    expected = dict(everything("cpu", groups["gloo", tuple(own)]))
    for device in ("tpu", "cpu"):
        for name, result in everything(device, groups["tpu_dist", tuple(own)]):
            same({name: result}, {name: expected[name]})


@pytest.mark.parametrize(
    "members",
    [
        [[0, 1, 2, 3]],
        [[0, 2], [1, 3]],
        pytest.param([[0, 1, 2]], marks=pytest.mark.long),
    ],
    ids=str,
)
def test_collectives_give_gloos_results(ranks, carrier, members):
    ranks.check(sum(map(len, members)), compare_with_gloo, members, carrier=carrier)


def beyond_gloo():
    rank, size = dist.get_rank(), dist.get_world_size()

    def everyones(*shape, dtype=torch.float32):
        return torch.stack([numbers(peer, *shape, dtype=dtype) for peer in range(size)])

    def reduced(op, dtype=torch.float32):
        dist.all_reduce(x := numbers(rank, 6, dtype=dtype).to("tpu"), op)
        return x.cpu()

    torch.testing.assert_close(reduced(ReduceOp.AVG), everyones(6).mean(0))
    same(reduced(dist._make_nccl_premul_sum(0.5)), everyones(6).sum(0) / 2)
    same(reduced(ReduceOp.SUM, torch.bool), everyones(6, dtype=torch.bool).any(0))
    same(reduced(ReduceOp.MIN, torch.bool), everyones(6, dtype=torch.bool).all(0))
    for dtype in (torch.int16, torch.uint64, torch.float8_e4m3fn):
        same(reduced(ReduceOp.MAX, dtype).float(), everyones(6).amax(0))

    odd = torch.tensor([-0.0, float("nan"), 1e-42, float("inf")])
    dist.broadcast(x := (odd if rank == 0 else torch.ones(4)).to("tpu"), 0)
    same(x.cpu().view(torch.int32), odd.view(torch.int32))

    parts = [torch.empty(peer, 2, device="tpu") for peer in range(size)]
    dist.all_gather(parts, numbers(rank, rank, 2).to("tpu"))
    same(parts, [numbers(peer, peer, 2) for peer in range(size)])
    parts = [numbers(rank, peer + 1).to("tpu") for peer in range(size)]
    dist.reduce_scatter(x := torch.empty(rank + 1, device="tpu"), parts)
    same(x, everyones(rank + 1).sum(0))
    dist.all_to_all(taken := [torch.empty(rank + 1, device="tpu") for _ in parts], parts)
    same(taken, list(everyones(rank + 1)))

    dist.all_reduce((x := numbers(rank, 2, 3).to("tpu")).T)
    same(x, everyones(2, 3).sum(0))
    future = dist.all_reduce(numbers(rank, 6).to("tpu"), async_op=True).get_future()
    same(future.then(lambda done: done.value()[0]).wait(), everyones(6).sum(0))
    with dist._coalescing_manager(device=torch.device("tpu")):
        dist.all_reduce(x := numbers(rank, 6).to("tpu"))
    same(x, everyones(6).sum(0))
    with torch.inference_mode():
        same(reduced(ReduceOp.SUM), everyones(6).sum(0))
    for mode in ("strict", "debug")[: 1 + rank % 2] * (2 - rank % 2):
        with torch.tpu.set_eager_mode(mode):
            same(reduced(ReduceOp.SUM), everyones(6).sum(0))

    alone = [dist.new_group([peer]) for peer in range(size)][rank]
    dist.all_reduce(x := numbers(rank, 6).to("tpu"), group=alone)
    same(x, numbers(rank, 6))

    launches = torch.tpu.stats()["launches"]
    dist.all_gather_object(objects := [None] * size, {"naïve": "é" * rank})
    assert objects == [{"naïve": "é" * peer} for peer in range(size)]
    dist.broadcast_object_list(objects := [rank, "a" * rank], 1)
    assert objects == [1, "a"]
    assert torch.tpu.stats()["launches"] == launches


def test_what_gloo_lacks(ranks, carrier):
    ranks.check(3, beyond_gloo, carrier=carrier)


def loose_messages():
    rank = dist.get_rank()
    sends = [dist.isend(numbers(rank + tag, 3).to("tpu"), 1 - rank, tag=tag) for tag in (1, 2)]
    dist.recv(second := torch.empty(3, device="tpu"), 1 - rank, tag=2)
    source = dist.recv(first := torch.empty(3, device="tpu"), tag=1)
    assert source == 1 - rank
    for work in sends:
        work.wait()
    same((first, second), (numbers(2 - rank, 3), numbers(3 - rank, 3)))


def test_gloo_carries_tags_and_any_source(ranks):
    ranks.check(2, loose_messages)


def test_a_compiled_function_gives_a_pending_input_its_gradient(fresh_dynamo):
    function = torch.compile(lambda x, weight: (x * weight).sin())
    for rows in (3, 4, 5):
        x, weight = (torch.ones(rows, 2).to("tpu").requires_grad_() for _ in range(2))
        pending = functional.AsyncCollectiveTensor(x.detach()).requires_grad_()
        function(pending, weight).sum().backward()
        torch.testing.assert_close(pending.grad.cpu() + 0, torch.ones(rows, 2).cos())


def both_devices():
    for device in ("tpu", "cpu"):
        dist.all_reduce(x := torch.ones(2).to(device))
        same(x, torch.full((2,), 2.0))
    dist.all_gather_object(objects := [None, None], dist.get_rank())
    assert objects == [0, 1]
    dist.barrier()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1).to("tpu"))
    model(torch.full((1, 2), float(dist.get_rank()), device="tpu")).sum().backward()
    same(model.module.weight.grad, torch.full((1, 2), 0.5))


@pytest.mark.parametrize("backend", [None, "tpu", "cpu:gloo,tpu:tpu_dist"])
def test_other_names_of_the_back_end(ranks, backend):
    ranks.check(2, both_devices, backend=backend)
