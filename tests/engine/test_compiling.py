"""What a wait for the compiler is like: in parallel, open to Ctrl-C, and no longer than need be."""

import inspect
import os
import re
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional

from torch_tpu._reports._recompiles import RecompileWarning

# Another process claims every key in the cache, so no compile ends until it lets go.
STALLING = """
    import os, signal, subprocess, sys, threading, pytest, torch

    torch.ones(1).to("tpu")
    CLAIM = (
        "import fcntl, sys; ledger = open(sys.argv[1], 'r+');"
        "fcntl.lockf(ledger, fcntl.LOCK_EX, 0, 1); print(flush=True); sys.stdin.read()"
    )

    def stall():
        ledger = os.environ["TORCH_TPU_CACHE_DIR"] + "/torchtpu.ledger"
        holder = subprocess.Popen(
            [sys.executable, "-c", CLAIM, ledger], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        holder.stdout.readline()
        return holder

    def press_ctrl_c():
        threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()

    signal.signal(signal.SIGINT, signal.default_int_handler)
"""


@pytest.mark.not_strict
def test_ctrl_c_stops_the_wait_and_loses_nothing(run_script, tmp_path):
    result = run_script(
        STALLING
        + """
    def interrupted(work):
        holder = stall()
        press_ctrl_c()
        with pytest.raises(KeyboardInterrupt):
            work()
        holder.communicate()

    x = torch.arange(4.0).to("tpu")
    x.add_(1).mul_(2)
    interrupted(x.cpu)
    assert x.tolist() == [2, 4, 6, 8]
    assert torch.tpu.stats()["compiles"] == 1
    x.sub_(2)
    interrupted(torch.tpu.synchronize)
    assert x.tolist() == [0, 2, 4, 6]

    # An op that is interrupted at its call has not happened.
    with torch.tpu.set_eager_mode("debug"):
        state = torch.tpu.get_rng_state()
        interrupted(x.uniform_)
        assert x.tolist() == [0, 2, 4, 6] and torch.equal(torch.tpu.get_rng_state(), state)
        weight = x.clone().requires_grad_()
        loss = weight.sin().sum()
        interrupted(loss.backward)
    with torch.tpu.set_eager_mode("strict"):
        holder = stall()
        y = x.neg().abs()
        press_ctrl_c()
        pytest.raises(KeyboardInterrupt, y.cpu)
        holder.communicate()
        assert y.tolist() == [0, 2, 4, 6]

        # A handler that does not raise lets the op go on, and it happens once.
        holder = stall()
        signal.signal(signal.SIGINT, lambda *_: holder.communicate())
        press_ctrl_c()
        assert x.pow_(2).tolist() == [0, 4, 16, 36]

    # The process can end while the compiler is still at work.
    signal.signal(signal.SIGINT, lambda *_: sys.exit(7))
    holder = stall()
    print("left", end="")
    press_ctrl_c()
    x.cumsum(0).cos().cpu()
    """,
        check=False,
        timeout=200,
        TORCH_TPU_CACHE_DIR=tmp_path / "cache",
        TORCH_TPU_PLATFORM="cpu",
    )
    assert (result.returncode, result.stdout, result.stderr) == (7, "left", "")


@pytest.mark.not_strict
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="one core compiles one program")
def test_strict_goes_on_recording_while_its_programs_compile_side_by_side(run_script, tmp_path):
    """Here only the first program's key is claimed, and the later ones reach the disk."""
    run_script(
        """
        import os, pathlib, subprocess, sys, time, torch
        from torch_tpu import _core

        folder = pathlib.Path(os.environ["TORCH_TPU_CACHE_DIR"])
        host = torch.arange(3.0)
        x = host.to("tpu")
        x.cos().cpu()
        (entry,) = folder.glob("*.ttx")
        entry.unlink()
        _core.call("tt_clear_programs")
        byte = (int.from_bytes(bytes.fromhex(entry.name[:16]), "little") >> 2) + 1
        claim = (
            "import fcntl, sys; ledger = open(sys.argv[1], 'r+');"
            f"fcntl.lockf(ledger, fcntl.LOCK_EX, 1, {byte}); print(flush=True); sys.stdin.read()"
        )
        command = [sys.executable, "-c", claim, folder / "torchtpu.ledger"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
            holder.stdout.readline()
            y = x.cos().sin().cumsum(0)
            while len(list(folder.glob("*.ttx"))) < 2:
                time.sleep(0.01)
            assert not entry.exists()
        torch.testing.assert_close(y.cpu(), host.cos().sin().cumsum(0))
        """,
        TORCH_TPU_CACHE_DIR=tmp_path / "cache",
        TORCH_TPU_EAGER_MODE="strict",
    )


def test_a_value_is_donated_only_after_the_launches_that_wait_to_read_it():
    host = torch.randn(131, 257)
    x = host.to("tpu")
    with torch.tpu.set_eager_mode("strict"):
        first = x.cos()
        second = first.sin()
        first.neg_().exp_()
        x.abs_()
    expected = (host.abs(), host.cos().neg().exp(), host.cos().sin())
    torch.testing.assert_close((x.cpu(), first.cpu(), second.cpu()), expected)


# ---- One-off work ----


def network():
    layers = [nn.Linear(6, 10), nn.LayerNorm(10), nn.Tanh(), nn.Linear(10, 10), nn.Linear(10, 3)]
    nn.init.normal_(layers[0].weight)  # which leaves the first draw unused
    return nn.Sequential(*layers)


def moved():
    return network().to("tpu")


def made_on_the_device():
    with torch.device("tpu"):
        return network()


def converted_on_the_device():
    return network().double().to("tpu").float()


@pytest.mark.parametrize(
    ("make_model", "make_optimizer"),
    [
        (moved, torch.optim.AdamW),
        (moved, torch.optim.RMSprop),
        (moved, lambda parameters: torch.optim.Adam(parameters, foreach=False)),
        (made_on_the_device, torch.optim.AdamW),
        (converted_on_the_device, torch.optim.SGD),
    ],
)
@pytest.mark.needs("setup_splits")
def test_the_first_step_is_the_program_of_every_step(make_model, make_optimizer):
    def train(model, device):
        optimizer, losses = make_optimizer(model.parameters()), []
        for _ in range(3):
            optimizer.zero_grad()
            loss = functional.mse_loss(model(inputs.to(device)), targets.to(device))
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    inputs, targets = torch.randn(5, 6), torch.randn(5, 3)
    with torch.tpu.capture() as programs:
        torch.manual_seed(0)
        losses = train(make_model(), "tpu")
    *initialisation, first, second, third = (program.stablehlo() for program in programs)
    assert first == second == third and "dot_general" in first
    assert not any("dot_general" in text for text in initialisation)
    assert len(set(initialisation)) <= 8
    if make_model is moved:
        assert not initialisation
    torch.manual_seed(0)
    assert losses == pytest.approx(train(make_model().cpu(), "cpu"), rel=1e-4)


@pytest.mark.needs("setup_splits")
def test_many_layers_are_initialised_by_a_few_programs():
    with torch.tpu.capture() as programs, torch.device("tpu"):
        layers = [nn.Linear(7, 9) for _ in range(300)]
    assert len({program.stablehlo() for program in programs}) == 2
    assert len({layer.bias.tolist()[0] for layer in layers}) == len(layers)


def test_what_a_loop_makes_on_every_pass_stays_fused():
    def draw():
        noises = [torch.rand(3, device="tpu") for _ in range(11)]
        return noises, torch.stack(noises).sum().item()

    draw()
    torch.tpu.reset_stats()
    for _ in range(12):
        noises, total = draw()
    assert torch.tpu.stats()["launches"] == 12
    assert total == pytest.approx(sum(noise.cpu().sum().item() for noise in noises))


# ---- A loop that keeps compiling ----


@pytest.mark.parametrize(("mode", "passes"), [("fused", 16), ("strict", 36)])
def test_a_loop_that_keeps_compiling_warns_once(mode, passes, set_bounds, monkeypatch):
    monkeypatch.setattr("torch_tpu._reports._recompiles._warned", set())
    x = torch.rand(2).to("tpu")
    set_bounds("off")
    with torch.tpu.set_eager_mode(mode), pytest.warns(RecompileWarning) as warned:
        for length in range(3 * passes, 4 * passes):
            line = inspect.currentframe().f_lineno + 1
            y = x.repeat(length)
            y.cpu()
    (warning,) = warned
    assert re.search(r"repeat\(Float\[2]\), gave \[\d+] and now gives", warning.message.args[0])
    assert f"test_compiling.py:{line}]" in warning.message.args[0]


def test_a_loop_whose_sizes_get_bounds_does_not_warn(mode):
    with torch.tpu.set_eager_mode(mode), warnings.catch_warnings():
        warnings.simplefilter("error")
        for length in range(2, 60):
            assert torch.ones(length).to("tpu").cos().neg().cpu().shape == (length,)
