"""TORCH_TPU_DUMP, TORCH_TPU_DISABLE, and the comparison of programs that rests on them."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.replay import jobs
from torch_tpu import _core
from torch_tpu._reports import _dump
from torch_tpu._startup import _settings

pytestmark = pytest.mark.not_strict

DOUBLING = """\
// cut: read, because the host needs a value
// split: no
// padded: no, because nothing calls for padding
// effort: quick, because it has not yet earned a long compile

module @torchtpu {
func.func @main(%1: tensor<3xf32>) -> (tensor<3xf32>) {
%2 = "stablehlo.add"(%1, %1) : (tensor<3xf32>, tensor<3xf32>) -> tensor<3xf32>
"func.return"(%2) : (tensor<3xf32>) -> ()
}
}
"""


def test_each_program_is_written_once_with_its_reasons(run_script, tmp_path):
    script = """
        import torch
        for size in (3, 3, 5, 6):
            x = torch.ones(size).to("tpu")
            (x + x).tolist()
        weights = [torch.randn(4, device="tpu", requires_grad=True) for _ in range(8)]
        sum(weights).sum().backward()
        torch.optim.SGD(weights).step()
    """
    run_script(script, TORCH_TPU_DUMP=' "my programs/new" ', RANK=None)
    paths = sorted((tmp_path / "my programs/new").iterdir())
    exact, padded, setup, *_, step = (path.read_text() for path in paths)
    assert exact == f"// line: {tmp_path}/script.py:4\n{DOUBLING}"
    assert "// padded: size 5 to 8, " in padded
    assert "a step has ended\n// split: 1 of the cut's" in setup and "set-up work" in step


@pytest.mark.slow
def test_looking_on_changes_no_decision(run_script, tmp_path):
    """A launch that waits in the queue has no buffer yet, which the memory in use shows."""
    script = """
        import contextlib, os, torch
        from tests.replay import jobs

        with contextlib.ExitStack() as stack:
            if "TORCH_TPU_LOG" in os.environ:
                stack.enter_context(torch.profiler.profile())
                stack.enter_context(torch.tpu.capture())
            with torch.tpu.set_eager_mode("strict"):
                x = torch.ones(64).to("tpu")
                queued = [x.sin(), x.cos()]
                print(torch.tpu.memory_allocated())
            jobs.train([9, 12, 15])
            torch.tpu.synchronize()
        print([torch.tpu.stats()[name] for name in ("launches", "compiles", "memory_hits", "cuts")])
    """
    root = Path(__file__).parents[2]
    plain = run_script(script, PYTHONPATH=root)
    watched = run_script(
        script, PYTHONPATH=root, TORCH_TPU_LOG="compiles,cuts", TORCH_TPU_DUMP=tmp_path
    )
    assert watched.stdout == plain.stdout
    assert ": step, because a step has ended" in watched.stderr


def test_a_folder_that_cannot_be_written_is_named(tmp_path, capsys):
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match="TORCH_TPU_DUMP must name a folder.*file"):
        _dump.Dump(tmp_path / "file")
    dump = _dump.Dump(tmp_path / "gone")
    (tmp_path / "gone").rmdir()
    for text in ("one", "two"):
        dump.write(f"\n\n{text}")
    assert capsys.readouterr().err.count("no more programs are written") == 1


def test_names_are_read_as_people_type_them(monkeypatch):
    monkeypatch.setenv("TORCH_TPU_DISABLE", ' "Donation, quick-compiles;LOOP_CUTS,"\r')
    assert _settings.disabled(_core.optimizations()) == {"donation", "quick_compiles", "loop_cuts"}


def test_a_wrong_name_lists_the_right_ones(run_script):
    script = "import torch; torch.ones(1, device='tpu')"
    result = run_script(script, check=False, TORCH_TPU_DISABLE="donaton")
    assert "TORCH_TPU_DISABLE cannot be 'donaton'. Use one of: donation, rewrites" in result.stderr


def test_the_manual_lists_every_name():
    page = (Path(__file__).parents[2] / "docs/api.md").read_text()
    assert [name for name in _core.optimizations() if f"`{name}`" not in page] == []


def update_in_place():
    torch.ones(3).to("tpu").add_(1).cpu()


def sum_rows():
    torch.ones(256, 256).to("tpu").sum(0).cpu()


def first_step():
    weights = [torch.randn(4, device="tpu") for _ in range(8)]
    sum(weights).cpu()


def dropping_gradients():
    weight = torch.ones(3).to("tpu").requires_grad_()
    optimizer = torch.optim.SGD([weight], 0.1)
    weight.sin().sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def many_layers():
    x = torch.ones(4).to("tpu")
    for weight in [torch.ones(4).to("tpu") for _ in range(100)]:
        x = (x * weight).sin()
    x.cpu()


def cuts_for(reason):
    return lambda programs: torch.tpu.stats()["cuts"].get(reason, 0) > 0


def text_has(pattern):
    return lambda programs: any(re.search(pattern, each.stablehlo()) for each in programs)


def returns_one_tensor(programs):
    return programs[-1].stablehlo().rpartition("return")[2].count("tensor<") == 1


def is_provisional(programs):
    return torch.tpu.stats()["provisional_launches"] > 0


def launches_over(count):
    return lambda programs: len(programs) > count


@pytest.mark.filterwarnings("ignore:a loop keeps compiling")
@pytest.mark.parametrize(
    ("name", "job", "shows"),
    [
        ("donation", update_in_place, text_has("aliasing_output")),
        ("rewrites", sum_rows, text_has("dot_general")),
        ("backward_cuts", jobs.JOBS["accumulation"], cuts_for("backward")),
        ("loop_cuts", jobs.long_loop, cuts_for("loop")),
        ("ahead_cuts", jobs.deep_inference, cuts_for("ahead")),
        ("late_step_cuts", dropping_gradients, returns_one_tensor),
        ("setup_splits", first_step, launches_over(1)),
        pytest.param(
            "obstacle_splits",
            jobs.fourier_transform_in_a_step,
            launches_over(8),
            marks=pytest.mark.long,
        ),
        ("blocks", many_layers, launches_over(8)),
        (
            "quick_compiles",
            sum_rows,
            is_provisional,
        ),
        ("promotions", many_layers, is_provisional),
    ],
)
def test_a_name_switches_its_optimisation_off(name, job, shows, disable, set_bounds):
    for names in ([], [name]):
        disable(*names)
        set_bounds("off" if name == "blocks" else "auto")  # which must not switch that off
        torch.tpu.synchronize()
        torch.tpu.reset_stats()
        with torch.tpu.capture() as programs:
            job()
        assert shows(programs) == (not names)


@pytest.mark.slow
def test_with_everything_off_training_is_right_and_no_memory_is_pooled(run_script):
    script = """
        import torch
        from bench import workloads

        for mode in ("fused", "strict"):
            torch.tpu.set_eager_mode(mode)
            ours, theirs = (workloads.prepare("mlp", device) for device in ("tpu", "cpu"))
            for _ in range(3):
                torch.testing.assert_close(ours(), theirs(), rtol=1e-5, atol=0)
        (torch.ones(1 << 24, device="tpu") + 1).sum().item()
        assert torch.tpu.memory_reserved() == torch.tpu.memory_allocated()
    """
    names = ",".join(_core.optimizations())
    run_script(script, TORCH_TPU_DISABLE=names, PYTHONPATH=Path(__file__).parents[2])


@pytest.mark.slow
def test_a_replay_shows_what_changed(tmp_path, monkeypatch):
    def replay(*arguments):
        command = [sys.executable, "-m", "tests.replay", "mlp", "--folder", tmp_path]
        root = Path(__file__).parents[2]
        return subprocess.run([*command, *arguments], cwd=root, capture_output=True, text=True)

    assert replay("--save").returncode == 0
    monkeypatch.setenv("TORCH_TPU_DISABLE", "donation")
    result = replay()
    assert result.returncode == 1 and "Changed: mlp" in result.stderr
    assert re.search(r"^-.*(aliasing_output|buffer_donor)", result.stdout, re.MULTILINE)
