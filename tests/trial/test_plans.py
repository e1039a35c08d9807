"""What `torchtpu check` makes of real training scripts, and how well it projects them."""

import pytest

from bench.estimates import rows
from bench.estimates.__main__ import is_as_promised

CHECK = "check --no-compiler --shapes-only --steps 3"
TRAINING = """
import os, sys, torch, transformers
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import parallel

batch, *features = sys.argv[1:]
family = "Qwen3Moe" if "experts" in features else "Llama"
config = getattr(transformers, f"{family}Config")(
    vocab_size=8192, hidden_size=2048, intermediate_size=8192, num_hidden_layers=6,
    num_attention_heads=16, num_key_value_heads=4, use_cache=False,
    num_experts=8, num_experts_per_tok=2, moe_intermediate_size=1024,
)
with torch.device("meta"):
    model = transformers.AutoModelForCausalLM.from_config(config)
if "recompute" in features:
    model.gradient_checkpointing_enable()
if "shard" in features:
    ranks = 2 if "tensors" in features else 1
    shape, names = (int(os.environ["WORLD_SIZE"]) // ranks, ranks), ("data", "tensor")
    mesh = torch.distributed.init_device_mesh("cuda", shape, mesh_dim_names=names)
    for layer in model.model.layers if ranks > 1 else ():
        styles = dict.fromkeys(("gate_proj", "up_proj"), parallel.ColwiseParallel())
        styles["down_proj"] = parallel.RowwiseParallel()
        parallel.parallelize_module(layer.mlp, mesh["tensor"], styles)
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=mesh["data"], mp_policy=MixedPrecisionPolicy(torch.bfloat16))
model.to_empty(device="cuda")
optimizer = torch.optim.AdamW(model.parameters(), foreach="tensors" not in features)
while True:
    for part in range(4 if "accumulate" in features else 1):
        tokens = torch.randint(8192, (int(batch), 2048)).cuda()
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(tokens, attention_mask=torch.ones_like(tokens), labels=tokens).loss
        if "read" in features:
            loss.item()
        if "unsynced" in features:
            model.set_requires_gradient_sync(part == 3)
        loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.fixture
def checked(trial):
    def run(target, *arguments, source=TRAINING):
        outcome = trial(f"{CHECK} --target {target}", source, *map(str, arguments))
        assert outcome.report, outcome.errors
        assert not outcome.report["fallbacks"]
        return outcome.report

    return run


def followed(plan):
    return [plan["batch"], *["shard"] * plan["shards"], *["recompute"] * plan["recomputes"]]


@pytest.mark.parametrize(
    ("written", "target"),
    [((1,), "v5e-16"), pytest.param((12, "shard", "recompute"), "v6e-64", marks=pytest.mark.long)],
    ids=["plain", "sharded"],
)
def test_a_script_that_follows_its_plan_gets_the_plans_figures(checked, written, target):
    report = checked(f"{target.partition('-')[0]} --price 2", *written)
    (projected,) = (each for each in report["targets"] if each["target"] == target)
    plan = projected["plan"] | {"shards": True}  # the script has no DDP
    assert projected["is_projected"] and plan["batch"] != written[0] and not plan["recomputes"]
    direct = checked(target, *followed(plan))
    assert direct["fits"] and direct["tokens_per_second"] == pytest.approx(
        plan["tokens_per_second"], rel=0.15
    )
    costs = [each["cost_per_million_tokens"] for each in report["targets"] if each["fits"]]
    assert costs[0] <= 1.05 * min(costs) and costs[-1] >= max(costs) / 1.05
    assert projected["cost_per_hour"] == 2 * projected["chips"]


@pytest.mark.long
@pytest.mark.parametrize(
    "features", [("shard",), ("shard", "tensors", "read")], ids=["one program", "several"]
)
def test_the_largest_batch_is_where_it_stops_fitting_as_it_is(checked, features):
    largest = checked("v5e-8", 2, *features)["largest_batch"]
    report = checked("v5e-8", largest, *features)
    assert report["fits"] and not report["recomputed_share"]
    larger = checked("v5e-8", largest + 2, *features)
    assert larger["largest_batch"] == pytest.approx(largest, abs=1)
    # A read before the backward pass leaves nothing to recompute.
    assert larger["fits"] == (0 < larger["recomputed_share"] < 0.5) == ("read" not in features)


def test_a_step_is_priced_as_the_device_would_fit_it(checked):
    small, large = (checked("v5e-8", batch, "shard") for batch in (8, 48))
    assert large["fits"] and large["recomputed_share"] > 0.5 and not small["recomputed_share"]
    assert 1.1 < small["tokens_per_second"] / large["tokens_per_second"] < 1.4
    assert any("a second time" in note for note in large["notes"])


@pytest.mark.long
def test_what_fits_only_with_recomputation_is_told_so(checked):
    source = TRAINING.replace("2048)).cuda", "49152)).cuda")
    plan = checked("v5e-8", 1, "shard", source=source)["plan"]
    assert plan["recomputes"] and plan["shards"]
    direct = checked("v5e-8", *followed(plan), source=source)
    assert direct["fits"] and direct["peak_bytes"] == pytest.approx(plan["peak_bytes"], rel=0.2)
    assert direct["step_seconds"] == pytest.approx(plan["step_seconds"], rel=0.1)


@pytest.mark.long
def test_what_passes_between_programs_does_not_shrink_with_more_shards(checked):
    features = "shard", "read", "accumulate", "unsynced"
    report = checked("v5e", 1, *features)
    (plan,) = (each["plan"] for each in report["targets"] if each["target"] == "v5e-64")
    direct = checked("v5e-64", *followed(plan), *features)
    assert direct["peak_bytes"] == pytest.approx(plan["peak_bytes"], rel=0.15)
    assert direct["step_seconds"] == pytest.approx(plan["step_seconds"], rel=0.15)


def test_a_prompt_counts_towards_memory_and_a_batch_may_come_second(checked):
    source = """
        import torch
        model = torch.nn.Sequential(torch.nn.Embedding(8, 256), torch.nn.Linear(256, 65536)).cuda()
        with torch.no_grad():
            for length in (8192, *[1] * 9):
                model(torch.zeros(16, length, dtype=torch.int64).cuda())
        """
    report = checked("v5e-1", source=source)
    assert not report["fits"] and report["largest_batch"] == 7  # 2 GiB of logits for each
    source = """
        import torch
        model = torch.nn.TransformerEncoderLayer(128, 1).cuda()
        for _ in range(4):
            model(torch.zeros(48, 8, 128).cuda())
        """
    assert checked("v5e-1", source=source)["batch_size"] == 8


@pytest.mark.long
def test_tensor_parallelism_and_accumulation(checked):
    plain, split = (
        checked("v6e-8", 4, "shard"),
        checked("v6e-8", 4, "shard", "tensors", "accumulate"),
    )
    assert split["tokens_per_second"] * split["step_seconds"] == pytest.approx(4 * 4 * 4 * 2048)
    products = [each["seconds_by_kind"]["products"] for each in (plain, split)]
    assert 0.55 < products[1] / 4 / products[0] < 0.65  # the MLP is four fifths, and is halved
    assert split["seconds_by_kind"]["links"] > 4 * plain["seconds_by_kind"]["links"]


@pytest.mark.long
def test_experts_cost_what_the_active_ones_do(checked):
    few = checked("v6e-8", 4, "shard", "experts")
    many = checked(
        "v6e-8", 4, "shard", "experts", source=TRAINING.replace("experts=8", "experts=32")
    )
    assert many["state_bytes"] > 2.5 * few["state_bytes"] and not many["step_is_lower_bound"]
    at_peak = [each["matrix_unit_use"] * each["step_seconds"] for each in (few, many)]
    assert at_peak[1] == pytest.approx(at_peak[0], rel=0.02)


LOADING = """
import resource, sys, torch
import torch.distributed.checkpoint as shards
from torch.distributed.fsdp import fully_shard

with torch.device("meta"):
    model = torch.nn.Sequential(torch.nn.Linear(4096, 4096), torch.nn.Linear(4096, 4096))
if sys.argv[1] == "sharded":
    torch.distributed.init_process_group("nccl")
    fully_shard(model).to_empty(device="cuda")
    shards.load(model.state_dict(), checkpoint_id="sharded")
elif sys.argv[1] == "whole":
    model.load_state_dict(torch.load("whole.pt"), assign=True)
    assert "whole.pt" in open("/proc/self/maps").read()
    model.cuda()
else:
    model.to_empty(device="cuda")
with torch.no_grad():
    while True:
        model(torch.randn(8, 4096).cuda())
"""


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("way", ["empty", "whole", "sharded"])
def test_weights_are_read_however_they_were_made(checked, tmp_path, way):
    import torch.distributed.checkpoint

    weights = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096) for _ in range(2))).state_dict()
    torch.save(weights, tmp_path / "whole.pt")
    torch.distributed.checkpoint.save(weights, checkpoint_id=tmp_path / "sharded")
    report = checked("v6e-8", way, source=LOADING)
    assert report["step_seconds"] > 2 * 4096**2 * 4 / 1640e9


@pytest.mark.parametrize(
    "number", [15, 24, *(pytest.param(x, marks=pytest.mark.long) for x in (45, 99, 81))]
)
def test_a_published_row_lies_within_the_range_that_reports_give(number):
    assert is_as_promised(rows.compare(rows.published()[number]))
