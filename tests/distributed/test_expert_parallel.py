"""Experts that are spread over ranks give one process's results, with no read and no lost token."""

import statistics

import pytest
import torch
import torch.distributed as dist
import transformers

from tests.models import experts as models
from torch_tpu import _core
from torch_tpu._adapters import experts
from torch_tpu.tpu.distributed._sizes import common_size

pytestmark = pytest.mark.slow
long = pytest.mark.long

TOKENS, WIDTH = 6, 8


def routings(tokens, count, chosen):
    """An even one, and those that send every token to the first ranks, and to the last."""
    first = torch.arange(chosen).expand(tokens, -1)
    return torch.rand(tokens, count).argsort()[:, :chosen], first, count - 1 - first


def exchange_and_compare(held, chosen):
    group, rank, size = dist.group.WORLD, dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    shapes = (size * TOKENS, WIDTH), (size * TOKENS, chosen), (size * held, WIDTH, WIDTH)
    wholes = [torch.randn(shape, requires_grad=True) for shape in shapes]
    upstream = torch.randn(shapes[0])

    def own(x):
        return x.detach().chunk(size)[rank].contiguous().to("tpu")

    for choices in routings(size * TOKENS, size * held, chosen):
        x, scores, matrices = wholes
        expected = torch.einsum("td,tk,tkdf->tf", x, scores, matrices[choices])
        expected = expected, *torch.autograd.grad(expected, wholes, upstream)

        x, scores, matrices = parts = [own(whole).requires_grad_() for whole in wholes]
        here = experts.held_here(experts.share(own(choices), group), held, group)
        seating = experts.seat(here, held)
        ends = seating.counts.cumsum(0, dtype=torch.int32)
        rows = seating.rows_of(experts.share(x, group))
        # A kernel may leave anything in the rows of no expert, in either pass.
        spoilt = torch.where(seating.choice_in_row < 0, torch.nan, 1.0)[:, None]
        rows = torch._grouped_mm(rows * spoilt, matrices, ends) * spoilt
        found = experts.bring_back(seating.weighted_sums(rows, experts.share(scores, group)), group)
        found = found.detach(), *torch.autograd.grad(found, parts, own(upstream))
        torch.testing.assert_close(
            [x.cpu() for x in found], [x.detach().chunk(size)[rank] for x in expected]
        )


@pytest.mark.parametrize(
    ("size", "held", "chosen", "carrier"),
    [
        (2, 2, 3, "stablehlo"),
        pytest.param(2, 16, 2, "gloo", marks=long),
        pytest.param(3, 1, 2, "gloo", marks=long),
        pytest.param(4, 8, 2, "stablehlo", marks=long),
    ],
)
def test_no_routing_loses_a_token(ranks, size, held, chosen, carrier):
    ranks.check(size, exchange_and_compare, held, chosen, carrier=carrier)


def agree_on_sizes():
    pending = torch.ones(2, device="tpu") + 1
    dist.all_reduce(pending)
    launches = torch.tpu.stats()["launches"]
    pairs = [(37, 37), (0, 0), (0, 3), (513, 512), (600, 90)]
    sizes = [common_size(pair[dist.get_rank()], dist.group.WORLD) for pair in pairs]
    return sizes, torch.tpu.stats()["launches"] - launches, pending.tolist()


def test_ranks_agree_on_a_size_with_no_launch(ranks):
    assert (
        ranks.run(2, agree_on_sizes, carrier="stablehlo") == [([37, 1, 3, 640, 640], 0, [4, 4])] * 2
    )


def loss_of(model, step, part, lengths):
    ids = models.batch_for(step).chunk(len(lengths))[part][:, : lengths[part]].to(model.device)
    return model(ids, labels=ids).loss


def load(folder, **degrees):
    spread = transformers.distributed.DistributedConfig(**degrees)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, distributed_config=spread)


def train(folder, degrees, lengths, disabled=()):
    model = load(folder, **degrees).train()
    part = dist.get_rank() // degrees.get("tp_size", 1)
    losses, before = [], _core.disabled()
    _core.disable({*before, *disabled})
    try:
        with torch.tpu.full_compiles():
            for loss in models.train(model, lambda step: loss_of(model, step, part, lengths)):
                losses.append(loss)
                if len(losses) == 3:
                    torch.tpu.synchronize()
                    torch.tpu.reset_stats()
    finally:
        _core.disable(before)
    stats = torch.tpu.stats()
    return [loss.item() for loss in losses], stats


def check_training(ranks, folder, size, degrees, lengths, carrier, family="mixtral", disabled=()):
    model = models.make_model(family)
    model.save_pretrained(folder)

    def mean_loss(step):
        return sum(loss_of(model, step, i, lengths) for i in range(len(lengths))) / len(lengths)

    expected = [loss.item() for loss in models.train(model, mean_loss)]
    results = ranks.run(size, train, folder, degrees, lengths, disabled, carrier=carrier)
    steps = zip(*(losses for losses, _ in results), strict=True)
    assert [statistics.mean(step) for step in steps] == pytest.approx(expected, rel=1e-4)
    return [stats for _, stats in results]


@pytest.mark.parametrize(
    ("size", "degrees", "lengths", "carrier"),
    [
        pytest.param(2, {"fsdp_size": 2, "ep_size": 2}, (9, 9), "stablehlo", id="2"),
        *(
            pytest.param(*case, marks=long, id=name)
            for name, case in {
                "2 by gloo": (2, {"fsdp_size": 2, "ep_size": 2}, (9, 9), "gloo"),
                "4": (4, {"fsdp_size": 4, "ep_size": 4}, (9,) * 4, "stablehlo"),
                "4 by gloo": (4, {"fsdp_size": 4, "ep_size": 4}, (9,) * 4, "gloo"),
                "2 of 4": (4, {"fsdp_size": 4, "ep_size": 2}, (9,) * 4, "gloo"),
                "unequal batches": (2, {"fsdp_size": 2, "ep_size": 2}, (9, 4), "stablehlo"),
                "one batch": (2, {"tp_size": 2, "ep_size": 2}, (9,), "gloo"),
                "two batches": (4, {"fsdp_size": 2, "tp_size": 2, "ep_size": 4}, (9, 6), "gloo"),
            }.items()
        ),
    ],
)
def test_transformers_gives_one_processes_losses(ranks, tmp_path, size, degrees, lengths, carrier):
    for stats in check_training(ranks, tmp_path, size, degrees, lengths, carrier):
        assert (stats["compiles"], stats["disk_hits"], stats["cuts"].get("read", 0)) == (0, 0, 0)
        if carrier == "stablehlo" and len(set(lengths)) == 1:
            assert stats["launches"] == stats["cuts"]["step"] == 3


@long
def test_experts_with_biases_do_too(ranks, tmp_path):
    check_training(ranks, tmp_path, 2, {"fsdp_size": 2, "ep_size": 2}, (9, 5), "gloo", "gpt_oss")


@long
def test_its_own_exchange_is_as_right_and_still_reads(ranks, tmp_path):
    job = ranks, tmp_path, 2, {"fsdp_size": 2, "ep_size": 2}, (9, 9), "gloo"
    assert all(x["cuts"]["read"] for x in check_training(*job, disabled=["static_experts"]))


def choose_an_absent_expert(folder):
    layer = load(folder, fsdp_size=2, ep_size=2).model.layers[0].mlp.experts
    choices = torch.tensor([[0, models.EXPERTS]], device="tpu")
    tokens, weights = torch.ones(1, models.WIDTH, device="tpu"), torch.ones(1, 2, device="tpu")
    with pytest.raises(IndexError):
        layer(tokens, choices, weights).tolist()


@long
def test_an_expert_that_no_rank_has_is_an_error(ranks, tmp_path):
    models.make_model("mixtral").save_pretrained(tmp_path)
    ranks.check(2, choose_an_absent_expert, tmp_path, carrier="stablehlo")


def test_a_library_keeps_its_own_exchange_where_most_rows_would_be_empty():
    tokens = torch.empty(0, device="tpu")
    assert experts.suits(tokens, experts.MAX_ROOM)
    assert not experts.suits(tokens, experts.MAX_ROOM + 1) and not experts.suits(tokens.cpu(), 2)


@long
@pytest.mark.not_posed
@pytest.mark.filterwarnings("error:.*returned a view tensor")
def test_a_rehearsed_step_is_one_program(tmp_path):
    models.make_model("mixtral").save_pretrained(tmp_path)
    with torch.tpu.distributed.rehearse(world_size=4):
        model = load(tmp_path, fsdp_size=4, ep_size=4).train()
        steps = models.train(model, lambda step: loss_of(model, step, 0, (9,) * 4), steps=2)
        with torch.tpu.full_compiles():
            next(steps)
            torch.tpu.synchronize()
            with torch.tpu.capture() as programs:
                next(steps)
        (step,) = programs
        assert "stablehlo.all_to_all" in step.stablehlo()
        assert step.estimate("v6e-4").peak_bytes > 0
