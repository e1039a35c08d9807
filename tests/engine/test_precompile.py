"""Programs that are made in advance: for a TPU that is not here, and the stock library."""

import json
import os
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional

from torchtpu import _stock

pytestmark = pytest.mark.not_strict

FIRST_STEP = """
    import json, torch
    from torch import nn

    torch.manual_seed(0)
    layers = nn.Linear(23, 71), nn.ReLU(), nn.Linear(71, 71), nn.Tanh(), nn.Linear(71, 5)
    model = nn.Sequential(*layers)
    optimizer = torch.optim.AdamW(model.to("tpu").parameters())
    x, y = torch.randn(48, 23).to("tpu"), torch.randint(5, (48,)).to("tpu")
    nn.functional.cross_entropy(model(x), y).backward()
    optimizer.step()
    print(json.dumps([[p.tolist() for p in model.parameters()], torch.tpu.stats()["compiles"]]))
"""
STOCK = {"TORCH_TPU_BOUNDS": "stock", "TORCH_TPU_EAGER_MODE": "strict"}


def precompile(folder, *words):
    return subprocess.run(
        [sys.executable, "-m", "torchtpu", "precompile", *map(str, words)],
        env=os.environ | {"TORCH_TPU_CACHE_DIR": str(folder)},
        capture_output=True,
        text=True,
        timeout=900,
    )


@pytest.mark.libtpu
def test_a_scripts_programs_are_compiled_for_a_tpu(tmp_path):
    script, folder = tmp_path / "work.py", tmp_path / "cache"
    script.write_text(
        "import sys, torch\n"
        "x = torch.ones(int(sys.argv[1])).to('tpu')\n"
        "print([x.cos().sum().item() > 0 for _ in range(3)], x.cumsum(0).tolist())\n"
    )
    result = precompile(folder, "--target", "v6e-1", script, 2)
    assert (result.returncode, result.stdout) == (0, "[True, True, True] [1.0, 2.0]\n"), (
        result.stderr
    )
    assert "2 of 2 programs compiled for v6e-1" in result.stderr
    assert "not been tested on a TPU" in result.stderr
    assert "from 0 to 2 programs" in result.stderr
    assert "from 2 to 4 programs" in precompile(folder, "--target", "v5e-1", script, 2).stderr

    result = precompile(folder, "--target", "h100", script, 2)
    assert (result.returncode, result.stdout) == (1, "")
    assert "v6e" in result.stderr


def check_first_step(run_script, folder):
    weights, compiles = json.loads(run_script(FIRST_STEP, **STOCK).stdout)
    assert compiles > 10
    assert json.loads(run_script(FIRST_STEP, **STOCK, TORCH_TPU_CACHE_DIR=folder).stdout) == [
        weights,
        0,
    ]


@pytest.mark.slow
def test_the_smallest_stock_kernels_serve_a_new_network_with_the_same_bits(run_script, tmp_path):
    fill = """
        import torch
        from torchtpu import _stock

        for piece in _stock.pieces():
            if piece.args[0] is torch.float32 and max(piece.args[1:]) <= 128:
                piece()
    """
    run_script(fill, **STOCK, TORCH_TPU_CACHE_DIR=tmp_path / "cache")
    check_first_step(run_script, tmp_path / "cache")


@pytest.mark.long
def test_the_whole_stock_library(run_script, tmp_path):
    result = precompile(tmp_path / "cache")
    total = len(_stock.pieces())
    assert result.returncode == 0
    assert f"{total} of {total} groups" in result.stderr
    check_first_step(run_script, tmp_path / "cache")


@pytest.mark.parametrize(("rows", "width"), [(2, 3), (9, 9), (130, 7)])
def test_stock_kernels_give_the_cpus_results(rows, width, set_bounds):
    def train(device):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(width, 11), nn.GELU(), nn.Linear(11, width)).to(device)
        optimizer, x = torch.optim.Adam(model.parameters()), torch.randn(rows, width).to(device)
        for _ in range(2):
            functional.mse_loss(model(x).softmax(1), x).backward()
            optimizer.step()
        return [(p.detach().cpu(), p.grad.cpu()) for p in model.parameters()]

    set_bounds("stock")
    with torch.tpu.set_eager_mode("strict"), torch.tpu.capture() as programs:
        torch.testing.assert_close(train("tpu"), train("cpu"))
    products = [text for program in programs if "dot_general" in (text := program.stablehlo())]
    assert products and all("128x" in text for text in products)
