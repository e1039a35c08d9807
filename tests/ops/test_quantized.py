"""PyTorch's quantised tensors are made, stored, moved and dequantised on the device."""

import copy
import io

import pytest
import torch
from torch.testing import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:.*(quantize_per_tensor|TypedStorage)")

SCALES, ZEROS = torch.tensor([0.1, 0.02, 0.5]), torch.tensor([3, 0, 7])
SCHEMES = {
    "quint8": lambda x: torch.quantize_per_tensor(x, 0.02, 10, torch.quint8),
    "qint32": lambda x: torch.quantize_per_tensor(x, 1e-3, -4, torch.qint32),
    "qint8 by channel": lambda x: torch.quantize_per_channel(
        x, SCALES.to(x.device), ZEROS.to(x.device), 0, torch.qint8
    ),
    "float zero points": lambda x: torch.quantize_per_channel(
        x, SCALES.to(x.device), ZEROS.to(x.device) + 0.25, 0, torch.quint8
    ),
}


def numbers():
    return 3 * torch.randn(3, 8, generator=torch.Generator().manual_seed(0))


def assert_same(ours, expected):
    assert ours.is_tpu and ours.qscheme() == expected.qscheme() and ours.dtype == expected.dtype
    assert torch.equal(ours.cpu().int_repr(), expected.int_repr())
    assert_close(ours.cpu().dequantize(), expected.dequantize(), rtol=0, atol=0)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_quantising_and_back(scheme):
    ours, expected = (SCHEMES[scheme](numbers().to(device)) for device in ("tpu", "cpu"))
    assert_close(ours.int_repr().cpu(), expected.int_repr())
    assert_close(ours.dequantize().cpu(), expected.dequantize())
    assert_same(ours, expected)


def test_halves_are_rounded_as_on_the_cpu():
    halves = torch.arange(-96, 96) * 0.035
    ours, expected = (
        torch.quantize_per_tensor(halves.to(device), 0.07, -3, torch.qint8)
        for device in ("tpu", "cpu")
    )
    assert_same(ours, expected)


@pytest.mark.parametrize("scheme", ["quint8", "qint8 by channel"])
def test_moving_copying_and_saving(scheme):
    expected = SCHEMES[scheme](numbers())
    ours, stream = expected.to("tpu"), io.BytesIO()
    torch.save(ours, stream)
    stream.seek(0)
    for each in (ours, ours.clone(), copy.deepcopy(ours), torch.load(stream)):
        assert_same(each, expected)
    assert_same(ours[1], expected[1])
    assert "quantization_scheme" in repr(ours)


@pytest.mark.filterwarnings("ignore::torch_tpu._ops._fallback.FallbackWarning")
def test_other_ops_fall_back(allow_fallback):
    def run(device):
        x = SCHEMES["quint8"](numbers()).to(device)
        return x.relu(), torch.ops.quantized.add(x, x, 0.1, 2), x.clone().relu_(), x.t().max()

    for ours, expected in zip(run("tpu"), run("cpu"), strict=True):
        assert_same(ours, expected)


def test_bad_parameters_are_refused():
    x = numbers().to("tpu")
    with pytest.raises(RuntimeError, match="zero_point"):
        torch.quantize_per_tensor(x, 0.1, 300, torch.quint8)
    with pytest.raises(RuntimeError, match="length of scales"):
        torch.quantize_per_channel(x, SCALES, ZEROS, 1, torch.qint8)
    with pytest.raises(RuntimeError, match="Float"):
        torch.quantize_per_tensor(x.long(), 0.1, 0, torch.quint8)
