"""transformers' mixtures of experts, as they come: one program a step, whatever the routing."""

import pytest
import torch

from tests.models import experts

pytestmark = pytest.mark.slow

OTHER_FAMILIES = {
    "qwen3_moe": {},
    "olmoe": {},
    "qwen2_moe": {"shared_expert_intermediate_size": 24},
    "granitemoe": {},
    "gpt_oss": {"layer_types": ["full_attention"]},
}


def counts():
    stats = torch.tpu.stats()
    return stats["compiles"] + stats["disk_hits"], stats["launches"], stats["cuts"].get("read", 0)


def steps_of(model, forward):
    def loss_of(step):
        ids = experts.batch_for(step).to(model.device)
        return forward(ids, labels=ids, output_router_logits=True).loss

    return experts.train(model.train(), loss_of)


def check_training(make, wrap=lambda model: model):
    reference, model = make(), make().to("tpu")
    expected = torch.stack(list(steps_of(reference, reference)))
    torch.tpu.synchronize()
    with torch.tpu.full_compiles():
        losses, seen = zip(*((x, counts()) for x in steps_of(model, wrap(model))), strict=True)
    programs, launches, reads = (
        last - third for last, third in zip(seen[-1], seen[2], strict=True)
    )
    assert (programs, launches, reads) == (0, len(seen) - 3, 0)
    torch.testing.assert_close(torch.stack([x.cpu() for x in losses]), expected, rtol=1e-4, atol=0)
    torch.testing.assert_close(
        model.state_dict(), reference.state_dict(), check_device=False, rtol=1e-3, atol=1e-4
    )


@pytest.mark.parametrize(
    "family", ["mixtral", *(pytest.param(x, marks=pytest.mark.long) for x in OTHER_FAMILIES)]
)
def test_a_step_with_the_routers_loss_is_one_program_and_no_read(family):
    check_training(lambda: experts.make_model(family, **OTHER_FAMILIES.get(family, {})))


@pytest.mark.long
def test_so_is_a_compiled_step(fresh_dynamo):
    check_training(lambda: experts.make_model("mixtral"), torch.compile)


@pytest.mark.long
def test_lengths_that_vary_share_a_padded_program():
    def run(device):
        model = experts.make_model("qwen3_moe").to(device)

        def loss_of(step):
            ids = experts.batch_for(step, length=17 + step * 7 % 15).to(device)
            mask = torch.ones_like(ids).tril(12)
            return model(ids, mask, labels=ids, output_router_logits=True).loss

        return [(x.item(), counts()[0]) for x in experts.train(model, loss_of, steps=12)]

    with torch.tpu.full_compiles():  # a promotion is a compile too
        expected, found = run("cpu"), run("tpu")
    assert [x for x, _ in found] == pytest.approx([x for x, _ in expected], rel=1e-4)
    assert found[-1][1] - found[1][1] <= 1  # for ten more lengths
