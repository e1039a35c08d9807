"""What `torchtpu check` finds in scripts, and what it says of those that it cannot check."""

import json
import os
import re
import select
import subprocess
import sys
from pathlib import Path

import pytest

from tests.trial.conftest import MLP
from torchtpu._trial import check

CHECK = "check --shapes-only --target v6e-1"
ATTENTION = """
import torch
from torch import nn
from torch.nn import functional


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(256, 768, bias=False)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, -1, 128)).permute(2, 0, 3, 1, 4)
        return functional.scaled_dot_product_attention(q, k, v)


model = Block().to("cuda", torch.bfloat16)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(1000):
    x = torch.randn(2, 16, 256).to("cuda", torch.bfloat16)
    loss = model(x).sum()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 4 == 0:
        print(loss.item())
"""
CPU_ONLY_OP = """
library = torch.library.Library("mine", "DEF")
library.define("twice(Tensor x) -> Tensor")
library.impl("twice", lambda x: 2 * x, "CPU")
model = Block"""
PLANTED = {
    "head_size": ([("-1, 128", "-1, 64")], "return functional"),
    "read": ([("% 4 == 0", ">= 0")], "loss.item()"),
    "shape": ([("2, 16, 256", "2, 14 + step, 256")], "14 + step"),
    "fallback": (
        [("model = Block", CPU_ONLY_OP), ("model(x)", "model(torch.ops.mine.twice(x))")],
        "mine.twice(x)",
    ),
    "cuda_only": (
        [("import nn\n", "import nn\nfrom flash_attn import flash_attn_func\n")],
        "flash",
    ),
}


def test_a_clean_script_gets_no_advice(trial):
    guarded = "try:\n    import apex\nexcept ImportError:\n    apex = None\n"
    guarded += guarded.replace("apex", "bitsandbytes")  # which runs on the device
    outcome = trial("check --target v6e-1,V5E-1", guarded + ATTENTION)
    report = outcome.report
    assert outcome.status == 0, outcome.errors
    assert (report["advice"], report["fallbacks"], report["recompiles"]) == ([], {}, [])
    assert [(x["module"], x["is_optional"]) for x in report["cuda_only"]] == [("apex", True)]
    assert [x["target"] for x in report["targets"] if x["fits"]] == ["v6e-1", "v5e-1"]
    assert re.search(r"estimated for +v6e-1 +v5e-1", outcome.output)
    assert report["peak_bytes"] >= 2 * 256 * 768 * 2  # the weight and its gradient
    assert 0 < report["matrix_unit_use"] < 1 and report["step_seconds"] > 0
    assert (report["launches_per_step"], report["batch_size"], report["ops"]["mm"]) == (1, 2, 2)
    least, most = report["step_seconds_range"]
    assert least < report["step_seconds"] < most
    on_device = {kind: x for kind, x in report["seconds_by_kind"].items() if kind != "host"}
    assert sum(on_device.values()) == pytest.approx(report["step_seconds"])
    assert on_device["attention"] > 0 == on_device["links"] and on_device["products"] > 0
    assert {"Block", "Block.qkv"} <= {layer["name"] for layer in report["layers"]}
    (read,) = report["host_reads"]
    assert read["location"].endswith(f"train.py:{outcome.line_of('item()')}") and read["count"] == 2


@pytest.mark.parametrize("kind", PLANTED)
def test_a_planted_problem_is_found_at_its_line(kind, trial):
    source, (edits, culprit) = ATTENTION, PLANTED[kind]
    for old, new in edits:
        source = source.replace(old, new)
    outcome = trial(CHECK, source)
    assert outcome.status == (kind == "cuda_only"), outcome.errors
    (advice,) = outcome.report["advice"]
    assert (advice["kind"], advice["line"]) == (kind, outcome.line_of(culprit))
    assert f"train.py:{advice['line']}: {advice['message']}" in outcome.output
    assert list(outcome.report["fallbacks"]) == ["mine::twice"] * (kind == "fallback")
    assert bool(outcome.report["recompiles"]) == (kind == "shape")


def test_advice_on_sizes_and_dtypes_of_an_inference_script(trial):
    outcome = trial(
        CHECK,
        """
        import torch
        model = torch.nn.Linear(260, 260, bias=False).to("tpu")
        x = torch.randn(4096, 260).to("tpu")
        with torch.no_grad():
            while True:
                y = model(x)
        """,
    )
    advice = {each["kind"]: each for each in outcome.report["advice"]}
    assert {kind: each["line"] for kind, each in advice.items()} == {"padding": 6, "precision": 6}
    assert "260 is padded to 384" in advice["padding"]["message"]
    assert 0 < advice["precision"]["gain_seconds"] < outcome.report["step_seconds"]


NEAR_THE_LIMIT = """
import sys, torch
idle = torch.nn.Parameter(torch.randn(4096, 1 << 18)).to("tpu")  # 4 GiB that no program takes
layer = torch.nn.ReLU()
layer.weight = torch.nn.Parameter(torch.ones(1))
x = torch.empty(int(sys.argv[1]), 1 << 18).to("tpu")
with torch.no_grad():
    while True:
        layer(torch.ones(1, device="tpu"))  # a call of a model marks a step
        y = x.neg()
        torch.tpu.synchronize()
        del y
"""


@pytest.mark.parametrize(("mebibytes", "fits"), [(8050, True), (8072, False)])
def test_the_verdict_turns_at_the_devices_limit(mebibytes, fits, trial):
    source = NEAR_THE_LIMIT.replace("4096, 1 << 18", "1")
    outcome = trial("check --shapes-only --target v5e-1", source, str(mebibytes))
    report = outcome.report
    assert (outcome.status, report["fits"]) == (not fits, fits)
    assert report["peak_bytes"] == pytest.approx(2 * mebibytes * 2**20, rel=2e-3)
    assert (report["peak_bytes"] <= report["memory_bytes"]) == fits


def test_tensors_that_no_program_takes_count_too(trial):
    outcome = trial("check --shapes-only --target v5e-1", NEAR_THE_LIMIT, "7168")
    assert outcome.report["excess_bytes"] == pytest.approx(2.25 * 2**30, rel=1e-2)
    assert "2.25 GiB too much" in outcome.output


def test_shapes_only_computes_masks_and_counts_and_nothing_else(trial):
    source = """
        import torch
        mask = torch.tensor([1, 1, 0]).to("tpu")
        x = torch.full((3,), 2.0).to("tpu")
        assert [(x + 1).tolist(), mask.sum().item(), x[mask > 0].shape] == [[0] * 3, 2, (2,)]
        """
    outcome = trial(CHECK, source)
    assert outcome.status == 0, outcome.errors
    assert "a value read from the device is zero" in outcome.output


LLAMA = Path(__file__).parents[2] / "examples" / "llama3_8b.py"


def test_llama_8b_does_not_fit_one_chip(trial):
    outcome = trial(
        "check --shapes-only --steps 3 --target v5e-1",
        LLAMA.read_text().replace('"RANK" in os.environ', "False"),
    )
    assert (outcome.status, outcome.report["fits"]) == (1, False)
    assert outcome.report["held_bytes"] == pytest.approx(8.03e9 * 16, rel=1e-2)
    assert f"FSDP2 it should fit {outcome.report['smallest_slice']}" in outcome.output


@pytest.mark.long
def test_llama_8b_fits_the_slice_that_is_named(trial):
    named = trial("check --shapes-only --target v5e-1", LLAMA.read_text()).report["smallest_slice"]
    outcome = trial(f"check --shapes-only --target {named}", LLAMA.read_text())
    assert outcome.status == 0, outcome.output + outcome.errors
    assert outcome.report["fits"]


@pytest.mark.parametrize(
    "wrapped",
    ["nn.parallel.DistributedDataParallel(model, device_ids=[0])", "fully_shard(model)"],
    ids=["DDP", "FSDP2"],
)
def test_a_distributed_script_is_one_rank_of_the_slice(wrapped, trial):
    start = (
        "from torch.distributed.fsdp import fully_shard\n"
        f'torch.distributed.init_process_group("nccl")\nmodel = {wrapped}\n'
        "assert torch.distributed.get_world_size() == 8\noptimizer ="
    )
    outcome = trial("check --shapes-only --target v6e-8", MLP.replace("optimizer =", start))
    assert outcome.status == 0, outcome.errors
    assert outcome.report["world_size"] == 8 and outcome.report["collectives"] > 0
    assert outcome.report["seconds_by_kind"]["links"] > 0
    assert outcome.report["examples_per_second"] == pytest.approx(
        8 * 32 / outcome.report["step_seconds"]
    )
    assert not outcome.report["step_is_lower_bound"]


@pytest.mark.parametrize(
    ("words", "source", "message"),
    [
        (CHECK, "x = 1\n{}['lost']", r"(?s)train.py crashed.*line 2.*KeyError: 'lost'"),
        (CHECK, "raise SystemExit('no data')", "exited with 'no data'"),
        (CHECK, "import os\nos.abort()", "ended abruptly: Aborted"),
        (
            CHECK,
            "import apex\napex.amp.initialize()",
            r"apex, imported at .*train.py:1, needs CUDA",
        ),
        (f"{CHECK} --timeout 3", "while True: pass", "did not end within the timeout of 3 s"),
        (CHECK, MLP.replace('"cuda"', '"cpu"'), "never used the device"),
        (
            "check --target v6e-4",
            f"import torch\ntorch.distributed.init_process_group('nccl', world_size=8)\n{MLP}",
            "starts 8 ranks, and v6e-4 has only 4 devices",
        ),
        ("check --target h100", MLP, "unknown TPU target 'h100'.*v6e-8"),
        ("check --target v6e --price v6e=cheap", MLP, "--price takes .* not 'v6e=cheap'"),
    ],
    ids=["crash", "exit", "abort", "CUDA", "endless", "CPU", "ranks", "target", "price"],
)
def test_what_cannot_be_checked_says_why(words, source, message, trial):
    outcome = trial(words, source)
    assert (outcome.status, outcome.report) == (2, None)
    assert re.search(message, outcome.errors), outcome.errors


def test_three_billion_weights_are_refused_for_a_v5e_and_accepted_for_a_v5p(trial):
    source = """
        import torch
        model = torch.nn.Sequential(*(torch.nn.Linear(8192, 8192) for _ in range(48))).cuda()
        optimizer = torch.optim.AdamW(model.parameters())
        while True:
            model(torch.randn(8, 8192).cuda()).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        """
    outcome = trial("check --no-compiler --shapes-only --target v5e-1,v5p-8", source)
    assert outcome.status == 1, outcome.errors
    assert [each["fits"] for each in outcome.report["targets"]] == [False, True]
    assert outcome.report["estimators"] == {"memory": "cost model", "time": "cost model"}
    assert outcome.report["state_bytes"] == pytest.approx(48 * 8192**2 * 12, rel=1e-2)


# The script runs in the process that would load libtpu, so it can put a stand-in there.
WITH_A_COMPILER = """
import dataclasses, pathlib, sys, torch
from torch_tpu import _core
from torch_tpu._startup import _platform
from torch_tpu.tpu import programs

def compile_for(*_):
    if sys.argv[1] == "refuses":
        raise torch.OutOfMemoryError("Used 40.00G of 31.25G hbm")
    names = [field.name for field in dataclasses.fields(programs.Estimate)[1:]]
    return dict.fromkeys(names) | {"peak_bytes": 1 << 30, "least_seconds": 0.5}

_platform.find_libtpu, _core.compile_for = lambda: pathlib.Path("none"), compile_for
"""


def test_the_compiler_is_a_second_opinion_and_decides_what_fits(trial):
    outcome = trial(CHECK, WITH_A_COMPILER + MLP, "compiles")
    report, opinions = outcome.report, outcome.report["opinions"]
    assert report["estimators"] == {"memory": "compiler", "time": "cost model"}
    assert report["peak_bytes"] >= 1 << 30 > opinions["cost model"]["peak_bytes"]
    assert opinions["compiler"]["step_seconds"] == 0.5 > report["step_seconds"]
    assert "The compiler needs 1.00 GiB, and the cost model expects" in outcome.output
    assert "the compiler expects 500 ms a step, and the cost model" in outcome.output
    assert re.search(r"peak memory, by the compiler +1.00 GiB", outcome.output)

    refused = trial(CHECK, WITH_A_COMPILER + MLP, "refuses")
    assert (refused.status, refused.report["opinions"]["cost model"]["fits"]) == (1, True)
    unasked = trial(f"{CHECK} --no-compiler", WITH_A_COMPILER + MLP, "refuses")
    assert (unasked.status, list(unasked.report["opinions"])) == (0, ["cost model"])


@pytest.mark.parametrize(
    ("texts", "prices"),
    [
        (["v6e=2.70"], {"v6e": 2.7}),
        ([" V6E = $2.7, v5litepod:1.2;", "tpu7x=12"], {"v5e": 1.2, "v6e": 2.7, "tpu7x": 12}),
        (["3", "v4=.5"], {"v4": 0.5, "v5e": 3, "v5p": 3, "v6e": 3, "tpu7x": 3}),
    ],
)
def test_prices_as_people_type_them(texts, prices):
    assert check._prices(texts) == prices


@pytest.mark.parametrize("text", ["2,70", "v6e=0", "h100=3", "-1", "nan"])
def test_a_price_that_is_unclear_is_refused(text):
    with pytest.raises(check.TrialError, match="--price takes"):
        check._prices([text])


# The first release wrote them, with a stand-in for the compiler.
RELEASED = Path(__file__).parents[1] / "data" / "check_report1.json"
RELEASED_PILOT = RELEASED.with_name("pilot_report1.json")


def show(*words):
    command = [sys.executable, "-m", "torchtpu", "show", *words]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("report", "words"),
    [(RELEASED, "step time, by the compiler"), (RELEASED_PILOT, "88 KiB by the compiler")],
)
def test_a_report_of_the_first_release_still_opens(report, words, tmp_path):
    ended = show("--html", tmp_path / "page.html", report)
    assert ended.returncode == 0, ended.stderr
    assert "It fits v6e-1" in ended.stdout and words in ended.stdout
    assert "It fits v6e-1" in (tmp_path / "page.html").read_text()


def test_a_new_report_has_every_released_field(trial, tmp_path):
    released = json.loads(RELEASED.read_text())
    outcome = trial("check --target v6e-1,v5e", MLP)
    assert outcome.report.keys() >= released.keys()
    assert all(x.keys() >= released["targets"][0].keys() for x in outcome.report["targets"])
    assert show(tmp_path / "report.json").stdout == outcome.output


@pytest.mark.parametrize(
    ("text", "message"),
    [("[1]", "not a report"), ('{"format": 2}', "format 2"), ("", "not a report")],
)
def test_what_is_no_report_is_named(text, message, tmp_path):
    (file := tmp_path / "report.json").write_text(text)
    ended = show(file)
    assert ended.returncode == 2 and message in ended.stderr


def test_the_script_ends_when_the_command_is_killed(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "train.py").write_text("import time\npipe = open('pipe', 'w')\ntime.sleep(200)")
    command = [sys.executable, "-m", "torchtpu", "check", "--target", "v6e-1", "train.py"]
    with subprocess.Popen(command, cwd=tmp_path) as process, (tmp_path / "pipe").open() as pipe:
        process.terminate()
        assert select.select([pipe], [], [], 60)[0]  # its end has closed
