"""The environment variables, as people really type them."""

import os
from pathlib import Path

import pytest

from torch_tpu._startup import _settings

pytestmark = pytest.mark.not_strict


@pytest.fixture(autouse=True)
def no_settings(monkeypatch):
    for name in list(os.environ):
        if name.startswith("TORCH_TPU_"):
            monkeypatch.delenv(name)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("strict", "strict"),
        ("STRICT", "strict"),
        (" Debug\t", "debug"),
        ('"strict"\r', "strict"),
        ("'debug'\r\n", "debug"),
        ("DeferAndFuse", "fused"),
        ("DEFER_NEVER", "strict"),
        ("defer-never-and-launch-blocking", "debug"),
        ("", "fused"),
        ('""', "fused"),
    ],
)
def test_spellings_of_a_mode(monkeypatch, text, expected):
    monkeypatch.setenv("TORCH_TPU_EAGER_MODE", text)
    assert _settings.eager_mode() == expected


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"DEFER_AND_FUSE": "True"}, "fused"),
        ({"DEFER_AND_FUSE": "0"}, "strict"),
        ({"LAUNCH_BLOCKING": "1", "DEFER_AND_FUSE": "1"}, "debug"),
        ({"LAUNCH_BLOCKING": "off"}, "fused"),
        ({"LAUNCH_BLOCKING": "1", "EAGER_MODE": "strict"}, "strict"),
    ],
)
def test_googles_mode_variables(monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(f"TORCH_TPU_{name}", value)
    assert _settings.eager_mode() == expected


@pytest.mark.parametrize("text", ["cuts,compiles", " Compiles , CUTS, ", "'cuts' 'compiles'"])
def test_log_topics(monkeypatch, text):
    monkeypatch.setenv("TORCH_TPU_LOG", text)
    assert _settings.log_topics() == {"compiles", "cuts"}


def test_a_path_keeps_its_case_and_inner_blanks(monkeypatch):
    monkeypatch.setenv("TORCH_TPU_PLUGIN", ' "~/My Plugins/a.so"\r')
    assert _settings.plugin() == Path.home() / "My Plugins/a.so"


@pytest.mark.parametrize(
    ("name", "right_values"),
    [
        ("TORCH_TPU_PLATFORM", "auto, tpu, cpu, cuda"),
        ("TORCH_TPU_EAGER_MODE", "debug, strict, fused"),
        ("TORCH_TPU_FALLBACK", "warn, error"),
        ("TORCH_TPU_LOG", "compiles, cuts, fallbacks"),
        ("TORCH_TPU_CHECK_NANS", "1, true, yes, on, 0"),
        ("TORCH_TPU_LAUNCH_BLOCKING", "1, true, yes, on, 0"),
    ],
)
def test_a_wrong_value_lists_the_right_ones(monkeypatch, name, right_values):
    monkeypatch.setenv(name, "maybe")
    with pytest.raises(ValueError, match=f"{name} cannot be 'maybe'.*{right_values}"):
        _settings.validate()


def test_settings_reach_the_device(run_script):
    run_script(
        """
        import torch, torch_tpu

        assert torch.tpu.eager_mode is torch.tpu.EagerMode.STRICT
        torch.tpu.eager_mode = "fused"
        x = torch.zeros(2).to("tpu")
        assert torch.tpu.eager_mode is torch.tpu.EagerMode.FUSED, "opening undid the choice"
        try:
            x / x
        except RuntimeError as error:
            assert "NaN" in str(error) and "script.py:8" in str(error), error
        else:
            raise AssertionError("the NaN passed")
        """,
        TORCH_TPU_EAGER_MODE="Strict ",
        TORCH_TPU_CHECK_NANS="1",
    )


def test_the_log_gives_the_users_line(run_script):
    result = run_script(
        """
        import torch, torch_tpu
        from torch_tpu._startup import _hooks
        x = torch.nn.functional.relu(torch.ones(3).to("tpu") + 1)
        x.tolist()
        _hooks.on_fallback("aten::foo.out", "no rule")
        """,
        TORCH_TPU_LOG="compiles,cuts,fallbacks",
        TORCH_TPU_PLATFORM="cpu",
    )
    cut, compiled, fallback = sorted(
        (line for line in result.stderr.splitlines() if line.startswith("torchtpu: ")),
        key=lambda line: ("fallback" in line, "compile" in line),
    )
    assert "read" in cut and cut.endswith("script.py:4]")
    assert "compile" in compiled and compiled.endswith("script.py:4]")
    assert "aten::foo.out" in fallback and fallback.endswith("script.py:5]")


def test_a_logger_may_seed_and_run_ops(run_script):
    run_script(
        """
        import torch
        from torch_tpu import _core

        other, seen = torch.ones(2, 5).to("tpu"), []

        def log(message):
            if not seen:
                seen.append(message)
                torch.tpu.manual_seed(1)
                other + 1

        _core.set_logger(_core.LOG_TOPICS["cuts"], log)
        drawn = torch.bernoulli(torch.ones(3).to("tpu"))
        _core.set_logger(0, log)
        assert seen and drawn.tolist() == [1, 1, 1]
        """,
        timeout=120,
        TORCH_TPU_EAGER_MODE="strict",
    )
