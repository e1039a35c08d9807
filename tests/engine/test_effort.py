"""New work is compiled quickly, and compiled again in full once it has recurred."""

import pytest
import torch

from bench.jobs.programs import JOBS
from torch_tpu import _core

pytestmark = pytest.mark.needs("quick_compiles")


def history_of(size, launches):
    """For each launch, whether it was provisional, and the compiles that were counted at it."""
    _core.call("tt_clear_programs")
    x = torch.rand(size, generator=torch.Generator().manual_seed(0))
    moved, history = x.to("tpu"), []
    for _ in range(launches):
        torch.tpu.reset_stats()
        assert torch.equal((moved + 1).cpu(), x + 1)
        history.append((torch.tpu.stats()["provisional_launches"], torch.tpu.stats()["compiles"]))
    return history


@pytest.mark.not_posed
def test_a_program_is_replaced_once_at_a_fixed_launch(mode):
    history = history_of(1 << 20, 60)
    switch = history.index((0, 1))
    assert history == [(1, 1), *[(1, 0)] * (switch - 1), (0, 1), *[(0, 0)] * (59 - switch)]
    assert history_of(1 << 20, 60) == history


@pytest.mark.not_posed
def test_heavy_work_is_compiled_in_full_at_once():
    assert history_of(1 << 24, 1) == [(0, 1)]


@pytest.mark.filterwarnings("ignore:a loop keeps compiling")
def test_a_notebooks_cells_wait_for_no_full_compile():
    _core.call("tt_clear_programs")
    torch.tpu.reset_stats()
    numbers = []
    for device in ("tpu", "cpu"):
        torch.manual_seed(0)
        numbers.append(JOBS["notebook"](device, lambda model: model))
    assert numbers[0] == pytest.approx(numbers[1], rel=1e-4, abs=1e-4)
    counts = torch.tpu.stats()
    assert counts["provisional_launches"] == counts["launches"] >= len(numbers[0])


def test_full_compiles_skip_the_quick_one_and_restore_the_switches():
    before = _core.disabled()
    with torch.tpu.full_compiles():
        assert history_of(4, 2) == [(0, 1), (0, 0)]
    assert _core.disabled() == before and history_of(4, 1) == [(1, 1)]


@pytest.mark.slow
@pytest.mark.not_strict
def test_cold_and_warm_runs_agree_and_a_compile_that_is_under_way_reaches_the_cache(
    run_script, tmp_path
):
    script = """
        import os, torch
        x = torch.linspace(0, 1, 1 << 16).to("tpu")
        for _ in range(int(os.environ["STEPS"])):
            total = x.sin().softmax(0).cumsum(0).sum().item()
        counts = torch.tpu.stats()
        print(total.hex(), counts["provisional_launches"], counts["compiles"])
    """

    def run(steps, folder):
        return run_script(script, STEPS=steps, TORCH_TPU_CACHE_DIR=tmp_path / folder).stdout.split()

    total, quick_launches, compiles = run(400, "first")
    assert compiles == "2" and run(400, "first") == [total, quick_launches, "0"]
    assert run(quick_launches, "second")[2] == "1"
    assert run(400, "second") == [total, quick_launches, "0"]


@pytest.mark.slow
@pytest.mark.not_strict
@pytest.mark.parametrize(
    ("own_flags", "is_tuned"),
    [(" ", True), ("--xla_backend_extra_options=-unroll-runtime=true ", False)],
)
def test_llvm_gets_our_flags_unless_it_has_the_users(run_script, tmp_path, own_flags, is_tuned):
    script = """
        import os, torch
        assert (torch.ones(2).to("tpu") + 1).tolist() == [2, 2]
        os.system('printf %s "$XLA_FLAGS"')
    """
    flags = f"{own_flags}--xla_dump_to={tmp_path / 'dump'}"
    assert run_script(script, XLA_FLAGS=flags).stdout == flags
    options = next(tmp_path.glob("dump/*.debug_options")).read_text()
    assert ("-force-vector-interleave" in options) == is_tuned
