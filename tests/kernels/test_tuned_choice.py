"""Which form a TPU gets, and what happens when it cannot have the tuned one."""

import dataclasses
import json
import os
import re
import signal
import types
from pathlib import Path

import pytest
import torch
from torch.nn import functional

from tests.kernels.test_tuned_attention import assert_near, counts, inputs, on_cpu
from tests.posing import posing_as
from tests.quick_compiles import QUICK_FLAGS
from torch_tpu import _core
from torch_tpu._startup import _platform
from torch_tpu.tpu import programs
from torchtpu import _precompile
from torchtpu._selftest import kernels as selftest
from torchtpu._trial.inside import compiler

pytestmark = [pytest.mark.slow, pytest.mark.needs("kernels")]

SHAPES_ONLY = """
import json, sys
import torch, transformers
from torch_tpu import _core

torch.tpu.init()
_core.check("tt_drop_data")


def step(model, tokens, **given):
    with torch.tpu.full_compiles(), torch.tpu.capture() as programs:
        model(input_ids=tokens, labels=tokens, use_cache=False, **given).loss.backward()
    return programs


def build(kind, **sizes):
    config = transformers.AutoConfig.for_model(kind, num_hidden_layers=2, vocab_size=512, **sizes)
    with torch.device("tpu"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


tokens = torch.zeros(1, 8192, dtype=torch.int64, device="tpu")
heads = {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8}
llama = build("llama", intermediate_size=14336, **heads)
steps = {
    "llama": step(llama, tokens),
    "padded": step(llama, tokens, attention_mask=(torch.arange(8192) > 99)[None].to("tpu")),
    "experts": step(build("mixtral", intermediate_size=4096, sliding_window=None, **heads), tokens),
}
texts = {
    f"{name} {target}": [program.stablehlo(target) for program in programs]
    for name, programs in steps.items()
    for target in ("v4-8", "v5e-8", "v5p-8", "v6e-8", "tpu7x-8")
}
assert "jax" not in sys.modules
json.dump(texts, open("texts.json", "w"))
"""


def calls_in(text):
    return sorted(re.findall(r"callee = @tuned_([a-z_]+)_[0-9a-f]{16}\}", text))


def test_training_steps_hold_the_kernels_on_each_chip(run_script, tmp_path):
    from tests.tpu_programs.verify import verify_program

    run_script(SHAPES_ONLY)
    texts = json.loads((tmp_path / "texts.json").read_text())
    attention = ["attention"] * 2 + ["attention_backward"] * 2
    grouped = ["grouped_rows"] * 8 + ["grouped_sums"] * 4
    keys_at_once = {"v5e-8": 2048, "v5p-8": 256, "v6e-8": 512, "tpu7x-8": 512}
    for name, parts in texts.items():
        (model, target), text = name.split(), "".join(parts)
        if target == "v4-8":  # no tuning is published for it
            assert "tpu_custom_call" not in text
            continue
        assert calls_in(text) == attention + grouped * (model == "experts"), name
        assert text.count('"tpu_custom_call"') == (6 + 2 if model == "experts" else 2), name
        # Only a mask needs the plain form beside the kernel.
        assert text.count("stablehlo.case") == 4 * (model == "padded"), name
        assert re.search(rf"block_kv_compute\\\\?.{{0,8}}: {keys_at_once[target]}\b", text), name
        assert f"\\22size\\22: {(96 if 'e' in target else 60) << 20}" in text, name
        for part in parts:
            verify_program(part)


def attention_programs(length=1024, depth=64, dtype=torch.bfloat16, heads=1, **given):
    x = torch.zeros(1, heads, length, depth, dtype=dtype).to("tpu")
    with torch.tpu.capture() as captured:
        _held = functional.scaled_dot_product_attention(x, x, x, **given)
    return captured


def attention_text(**given):
    return "".join(program.stablehlo("v6e-8") for program in attention_programs(**given))


@pytest.mark.not_posed
def test_only_where_it_is_known_to_win_and_at_the_precision_asked_for(disable):
    torch.tpu.reset_stats()
    assert calls_in(attention_text()) == ["attention"]
    assert not calls_in(attention_text(length=1023))
    assert not calls_in(attention_text(depth=32))
    assert not calls_in(attention_text(dtype=torch.float16))
    assert not calls_in(attention_text(dropout_p=0.5))
    wide = {"length": 1100, "dtype": torch.float32}
    for precision in ("HIGHEST", "HIGH", "DEFAULT"):
        with torch.tpu.precision(torch.tpu.Precision[precision]):
            assert bool(calls_in(attention_text(**wide))) == (precision == "DEFAULT")
    *_, program = attention_programs(**wide)
    lower = _core.program_costs(program._handle, "v6e-8", in_bfloat16=True)
    assert (
        lower.seconds_by_kind["attention"]
        > 0
        == program.estimate("v6e-8").seconds_by_kind["attention"]
    )
    assert calls_in(attention_text(length=512, heads=128)) == ["attention"]  # too many for one tile
    assert not calls_in(attention_text(length=511, heads=128))
    assert counts() == (0, 0)  # the open device has none
    disable("kernels")
    assert not calls_in(attention_text())


def test_a_kernel_that_the_compiler_refuses_gives_way_to_the_plain_form(run_script):
    """The plugin poses as a v6e, and has no Mosaic."""
    ended = run_script(
        """
        import torch
        from torch.nn.functional import scaled_dot_product_attention as attend

        def step(device):
            torch.manual_seed(0)
            x = torch.randn(1, 1, 1024, 64).bfloat16().to(device).requires_grad_()
            out = attend(x, x, x, is_causal=True)
            return [each.cpu() for each in (out, *torch.autograd.grad(out, x, x))]

        for _ in range(3):
            for ours, theirs in zip(step("tpu"), step("cpu")):
                bound = 2**-6 * theirs.abs().max().item()
                torch.testing.assert_close(ours, theirs, rtol=0, atol=bound)
        print(*map(torch.tpu.stats().get, ("tuned_kernels", "refused_kernels", "compiles")))
        """,
        XLA_FLAGS=" ".join(QUICK_FLAGS),
        **posing_as("v6e"),
    )
    assert ended.stdout.split() == ["0", "2", "1"]
    assert ended.stderr.count("cannot be used") == 1 and "Mosaic" in ended.stderr


@pytest.mark.parametrize(
    ("preamble", "reason"),
    [
        ("sys.modules['jax'] = None", "pip install 'torchtpu[pallas]'"),
        ("sys.exit()", "gave no answer"),
        # The tuned blocks fail, and the small ones do not.
        ("from torchtpu_kernels import tuning; tuning.BY_CHIP['v6e'] = None", None),
    ],
    ids=["no JAX", "the writer ends", "a second attempt"],
)
def test_a_kernel_that_cannot_be_written(interpret, capfd, preamble, reason):
    interpret("v6e", preamble)
    tensors = inputs(1024, 1024, batch=1, heads=(1, 1))
    for _ in range(2):
        out = functional.scaled_dot_product_attention(*(x.to("tpu") for x in tensors[:3])).cpu()
    assert_near([out], on_cpu(tensors)[:1])
    assert counts() == ((0, 1) if reason else (1, 0))
    assert capfd.readouterr().err.count(reason or "cannot be used") == bool(reason)


INTERRUPTS = """
import os, select, signal, time
select.select([0], [], [])
time.sleep(0.5)
os.kill(os.getppid(), signal.SIGINT)
time.sleep(20)
sys.exit()
"""


def test_ctrl_c_ends_the_wait_for_a_kernel(interpret):
    interpret("v6e", INTERRUPTS)
    tensors = inputs(1024, 1024, batch=1, heads=(1, 1))
    with pytest.raises(KeyboardInterrupt):
        functional.scaled_dot_product_attention(*(x.to("tpu") for x in tensors[:3])).cpu()
    assert counts() == (0, 0)
    interpret(None)
    out = functional.scaled_dot_product_attention(*(x.to("tpu") for x in tensors[:3]))
    assert_near([out.cpu()], on_cpu(tensors)[:1])


def test_an_estimate_does_without_a_refused_kernel(capsys):
    def text_of():
        return "plain" if "kernels" in _core.disabled() else "callee = @tuned_attention"

    def failing(error):
        def compile_text(text):
            if text != "plain":
                raise error
            return text

        return compile_text

    for error in (RuntimeError("Mosaic failed"), torch.OutOfMemoryError("in memory space vmem")):
        assert programs.compile_or_go_plain(text_of, failing(error)) == ("plain", False)
        assert str(error) in capsys.readouterr().err
    with pytest.raises(torch.OutOfMemoryError):
        programs.compile_or_go_plain(text_of, failing(torch.OutOfMemoryError("in hbm")))


@pytest.fixture
def tuned_program(monkeypatch):
    """Its tests replace the calls into libtpu."""
    monkeypatch.setattr(_platform, "required_libtpu", lambda _: Path("none"))
    x = torch.zeros(1, 1, 1024, 64, dtype=torch.bfloat16).to("tpu")
    with torch.tpu.capture() as captured:
        _held = functional.scaled_dot_product_attention(x, x, x)
    return captured[0]


@pytest.mark.not_posed
@pytest.mark.parametrize("plain_fits", [True, False])
def test_time_comes_from_the_plain_form(tuned_program, monkeypatch, capsys, plain_fits):
    def figures(text, *_):
        names = [field.name for field in dataclasses.fields(programs.Estimate)[1:]]
        if calls_in(text):
            return dict.fromkeys(names, 1) | {"estimated_seconds": None}
        if not plain_fits:
            raise torch.OutOfMemoryError("in hbm")
        return dict.fromkeys(names, 7)

    monkeypatch.setattr(_core, "compile_for", figures)
    estimate = tuned_program.compile_for("v6e-8")
    assert (estimate.peak_bytes, estimate.estimated_seconds) == (1, 7 if plain_fits else None)
    assert (programs.TIMED_PLAIN in capsys.readouterr().err) == plain_fits
    launch = types.SimpleNamespace(program=tuned_program._handle, other_bytes=0)
    target = types.SimpleNamespace(name="v6e-8", memory_bytes=2)
    opinion = compiler.opinion_of([launch] * 2, target, lambda _: None)
    assert (opinion.peak_bytes, opinion.fits) == (1, True)
    assert (opinion.step_seconds, opinion.step_is_timed_plain) == (
        14 if plain_fits else 2,
        plain_fits,
    )


@pytest.mark.not_posed
def test_precompile_does_without_a_refused_kernel(tuned_program, monkeypatch):
    seen = []

    def precompile_for(text, *_):
        seen.append(calls_in(text))
        if calls_in(text):
            raise RuntimeError("Mosaic failed")

    monkeypatch.setattr(_core, "precompile_for", precompile_for)
    _precompile._compile_all([tuned_program] * 2, "v6e-8", Path("none"), 0)
    assert seen == [["attention"], []]


@pytest.mark.not_posed
def test_the_writer_ignores_jaxs_variables_and_is_started_again(interpret, monkeypatch, tmp_path):
    monkeypatch.setenv("JAX_NUMPY_RANK_PROMOTION", "raise")
    monkeypatch.setenv("JAX_DEFAULT_MATMUL_PRECISION", "highest")
    pid_file = tmp_path / "pid"
    interpret(None, f"import os; print(os.getpid(), file=open({str(pid_file)!r}, 'w'), flush=True)")
    tuned_limit = f"\\22size\\22: {96 << 20}"  # a second attempt asks for none
    assert tuned_limit in attention_text(is_causal=True)
    pid = int(pid_file.read_text())
    os.kill(pid, signal.SIGKILL)
    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    assert tuned_limit in attention_text()


@pytest.mark.long
def test_the_self_test_compares_the_two_forms(interpret):
    interpret("v6e")
    finding = selftest.compare(selftest.cases(1024, 256)["the kernels of a grouped matmul"])
    assert (finding["tuned_kernels"], finding["refused_kernels"]) == (3, 0)
    assert finding["error"] > 0
