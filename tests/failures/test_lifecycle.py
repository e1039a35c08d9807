"""A process may be interrupted, may end, and may fork, at any point of the device's work."""

import signal

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.not_strict]

TRAINING = """
import os, signal, sys, threading, torch

model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.GELU()).to("tpu")
optimizer = torch.optim.AdamW(model.parameters())

def step(x):
    model(x.to("tpu")).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()

def train_for_ever():
    while True:
        step(torch.ones(2048, 256))

signal.signal(signal.SIGINT, signal.default_int_handler)
"""

ENDINGS = {
    "launches in flight": ("for _ in range(5): step(torch.ones(8192, 256))", 0),
    "compiles under way": (
        "torch.tpu.eager_mode = 'strict'; y = "
        "torch.ones(9).to('tpu').lgamma().erfinv().sort(); sys.exit(3)",
        3,
    ),
    "an exception": ("step(torch.ones(8192, 256)); 1 / 0", 1),
    "a busy thread": ("threading.Thread(target=step, args=[torch.ones(8192, 256)]).start()", 0),
    "Ctrl-C": (
        "step(torch.ones(2048, 256)); threading.Timer(0.2, os.kill, (os.getpid(), "
        "2)).start(); train_for_ever()",
        -signal.SIGINT,
    ),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_process_ends_with_its_own_status(ending, run_script):
    source, status = ENDINGS[ending]
    ended = run_script(TRAINING + source, check=False, timeout=120)
    assert ended.returncode == status, ended.stderr


def test_training_goes_on_after_each_ctrl_c(run_script):
    run_script(
        TRAINING
        + """
step(torch.ones(8, 256))  # Adam would be left with half of its state
for milliseconds in range(1, 60, 3):
    try:
        threading.Timer(milliseconds / 1000, os.kill, (os.getpid(), signal.SIGINT)).start()
        train_for_ever()
    except KeyboardInterrupt:
        torch.set_grad_enabled(True)  # it may have come inside the optimizer
        assert model[0].weight.isfinite().all()
""",
        timeout=120,
    )


def test_workers_fork_while_the_device_compiles_and_runs(run_script):
    run_script(
        TRAINING
        + """
data = torch.ones(1024, 256)
for epoch in range(6):
    with torch.tpu.set_eager_mode("strict"):
        pending = torch.ones(epoch + 1).to("tpu").exp().cumsum(0)
        for x in torch.utils.data.DataLoader(data, 512, num_workers=2, timeout=60):
            step(x)
    torch.testing.assert_close(pending.cpu(), torch.ones(epoch + 1).exp().cumsum(0))
""",
        timeout=180,
    )


def test_signatures_are_kept_only_if_they_recur_or_have_a_program(run_script):
    run_script("""
        import torch
        from torch_tpu import _C

        lowered = []
        negate = _C.Traced("negate", lambda x: [lowered.append(len(x)) or -x])

        def count_lowerings(lengths):
            lowered.clear()
            for length in lengths:
                negate([torch.empty(length, device="tpu")])
            return len(lowered)

        negate([torch.empty(2, device="tpu")])[0].cpu()
        many = range(3, 3003)
        assert count_lowerings(many) == len(many)
        assert count_lowerings([2]) == 0
        assert count_lowerings([3]) == 1
        count_lowerings(many)
        assert count_lowerings(many) == 0
    """)
