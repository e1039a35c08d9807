"""Exported models: their numbers from Python and from C, their file, and what they refuse."""

import functools
import os
import subprocess
from pathlib import Path

import pytest
import torch
from torch import nn
from torch._higher_order_ops import scan, while_loop

import torchtpu
from torch_tpu import _core
from torch_tpu._internal.export.export import exported_to_mlir
from torch_tpu._startup import _platform
from torch_tpu.export import _model, export, load

ROOT = Path(__file__).parents[2]
VERSION_1 = ROOT / "tests" / "data" / "version1.ttm"


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *arguments):
        return self.function(*arguments)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(11, 16)
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        self.head = nn.Linear(16, 11, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1], tokens.device)
        return self.head(self.layer(self.embedding(tokens), mask, is_causal=True))


def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 3)), torch.randn(4, 8)


def cnn():
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2)
    model, x = nn.Sequential(*layers, nn.Flatten(), nn.Linear(36, 5)), torch.randn(2, 3, 8, 8)
    model(x)  # gives the statistics values of their own
    return model.to(memory_format=torch.channels_last), x


def transformer():
    return Transformer(), torch.randint(11, (2, 5))


@functools.cache
def exported(make):
    torch.manual_seed(0)
    model, x = make()
    return export(torch.export.export(model.eval(), (x,))), x, model(x).detach()


def export_function(function, *arguments, **options):
    return export(torch.export.export(Function(function), arguments, **options))


@pytest.fixture
def reload(tmp_path):
    def save_and_load(model):
        model.save(tmp_path / "model.ttm")
        return load(tmp_path / "model.ttm")

    return save_and_load


@pytest.fixture(scope="module")
def run_exported(tmp_path_factory):
    program, folder = tmp_path_factory.mktemp("c") / "run_exported", _core.LIBRARY_PATH.parent
    source = [ROOT / "examples" / "run_exported.c", f"-I{ROOT / 'include'}"]
    library = [f"-L{folder}", "-ltorchtpu", f"-Wl,-rpath,{folder}"]
    subprocess.run(["cc", *source, *library, "-o", program], check=True)

    def run(*paths):
        command = [program, _platform.cpu_plugin(), *paths]
        return subprocess.run(command, env={}, capture_output=True, text=True, timeout=120)

    return run


@pytest.mark.parametrize("make", [mlp, cnn, transformer])
def test_the_c_example_gives_pytorchs_numbers(make, run_exported, tmp_path):
    model, x, expected = exported(make)
    paths = [tmp_path / name for name in ("model.ttm", "input", "output")]
    model.save(paths[0])
    x.numpy().tofile(paths[1])
    finished = run_exported(*paths)
    assert finished.returncode == 0, finished.stderr
    result = torch.frombuffer(bytearray(paths[2].read_bytes()), dtype=torch.float32)
    torch.testing.assert_close(result.view(expected.shape), expected)


def test_the_c_example_explains_itself(run_exported, tmp_path):
    listing = "input x: f32[2]\ninput index: i64[2]\noutput output_0: f32[2]\n"
    assert run_exported(VERSION_1).stdout == listing
    (short := tmp_path / "short").write_bytes(b"123")
    finished = run_exported(VERSION_1, short, short, tmp_path / "output")
    assert finished.returncode == 1
    assert "8 bytes, for x" in finished.stderr


@pytest.mark.not_strict
@pytest.mark.parametrize("make", [mlp, cnn, transformer])
@pytest.mark.libtpu
def test_it_compiles_for_a_tpu(make):
    model, _, _ = exported(make)
    assert model.compile_for("v6e-1").flops > 0


def test_tied_weights_are_stored_once():
    shapes = [weight.shape for weight in exported(transformer)[0].weights.values()]
    assert shapes.count((11, 16)) == 1


def test_a_program_from_the_device_is_the_same_and_launches_nothing(reload):
    from_cpu, x, expected = exported(mlp)
    torch.manual_seed(0)
    program = torch.export.export(mlp()[0].to("tpu"), (x.to("tpu"),))
    with torch.tpu.capture() as launched:
        model = torchtpu.export.export(program)
    assert not launched
    assert model.stablehlo() == from_cpu.stablehlo() == exported_to_mlir(program).serialize_text()
    result = reload(model)(x.to("tpu"))
    assert result.device.type == "tpu"
    torch.testing.assert_close(result.cpu(), expected)
    with pytest.raises(ValueError, match="v6e"):
        model.stablehlo("h100")


def test_inputs_and_outputs_of_every_form(reload):
    def function(x, unused, empty, scale):
        shift = torch.tensor([1.0, 2.0]) + torch.arange(2)
        return {"same": x, "view": x.t()[1:], "none": None, "empty": empty, "y": x * scale + shift}

    arguments = torch.randn(2, 3).t(), torch.randn(1), torch.empty(0, 2)
    results = reload(export_function(function, *arguments, 3))(*arguments)
    expected = [value for value in function(*arguments, 3).values() if value is not None]
    torch.testing.assert_close(list(results), expected)


def test_every_dtype_survives(reload):
    tensors = [torch.tensor([1.0, 2.0]).to(dtype) for dtype in _model.DTYPE_NAMES]
    model = export_function(lambda *xs: xs, *tensors)
    loaded = reload(model)
    assert (loaded.inputs, loaded.outputs) == (model.inputs, model.outputs)
    for result, tensor in zip(loaded(*tensors), tensors, strict=True):
        assert torch.equal(result.view(torch.uint8), tensor.view(torch.uint8))


def test_control_flow_is_exported(reload):
    def function(x):
        x = torch.cond(x.sum() > 0, lambda: x + 1, lambda: 1 - x)
        (x,) = while_loop(lambda x: x.sum() < 20, lambda x: (x * 2,), (x,))
        return scan(lambda total, row: (total + row, total + row), torch.zeros(()), x)[1]

    loaded = reload(export_function(function, torch.ones(3)))
    assert loaded(torch.ones(3)).tolist() == [8, 16, 24]
    assert loaded(torch.full((3,), -4.0)).tolist() == [10, 20, 30]


def test_a_version_1_file_still_runs():
    model, x = load(VERSION_1), torch.tensor([0.5, 0.25])
    assert model(x, index=torch.tensor([2, 0])).tolist() == [6.5, 2.25]
    with pytest.raises(IndexError, match="out of"):
        model(x, torch.tensor([3, 0]))
    with pytest.raises(ValueError, match=r"index was exported as torch.int64 \[2\]"):
        model(x, x)
    with pytest.raises(TypeError, match="'x', 'index'"):
        model(x)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: data[:-1], "truncated"),
        (lambda data: data[:-1] + b"!", "checksum"),
        (lambda data: data[:8] + b"\x02" + data[9:], "version 2"),
        (lambda data: b"", "not a model"),
    ],
)
def test_a_bad_file_is_refused(change, cause, tmp_path):
    (path := tmp_path / "model.ttm").write_bytes(change(VERSION_1.read_bytes()))
    with pytest.raises(ValueError, match=f"model.ttm.*{cause}"):
        load(path)


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def fail(_):
        raise OSError("the disk is full")

    (path := tmp_path / "model.ttm").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="full"):
        exported(mlp)[0].save(path)
    assert [(file, file.read_bytes()) for file in tmp_path.iterdir()] == [(path, b"old")]


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x.nonzero(), r"depends on data.*nonzero.*test_export.py:\d+"),
        (lambda x: x * x.sum().item(), r"reads a value.*test_export.py:\d+"),
        (lambda x: x + torch.rand(3), r"random numbers.*rand.*test_export.py:\d+"),
        (lambda x: torch.cond(x[0] > 0, torch.randn_like, torch.sin, (x,)), "random.*randn_like"),
        (lambda x: x.add_(1), "changes .* in place"),
    ],
)
def test_what_cannot_be_exported_names_its_cause(function, cause):
    with pytest.raises(NotImplementedError, match=cause):
        export_function(function, torch.ones(3))
    assert torch.ones(2, device="tpu").sum().item() == 2


def test_state_and_dynamic_sizes_are_refused():
    x = torch.randn(4, 2)
    with pytest.raises(NotImplementedError, match=r"changes (running|num_batches).*eval\(\)"):
        export(torch.export.export(nn.BatchNorm1d(2), (x,)))
    with pytest.raises(NotImplementedError, match="input has a dynamic size"):
        export(torch.export.export(nn.ReLU(), (x,), dynamic_shapes=[{0: torch.export.Dim("n")}]))
    with pytest.raises(TypeError, match="torch.export.export"):
        export(nn.ReLU())
