"""torch.use_deterministic_algorithms has the effects that it has on the CPU."""

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

ROWS = [2, 0, 2, 1, 0, 2]


@pytest.fixture(autouse=True)
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def count(device, *shape):
    return torch.arange(1.0, 1 + torch.Size(shape).numel()).view(shape).to(device)


def assign(x, key, values):
    x[key] = values
    return x


WRITES = {
    "rows": lambda x, i: assign(x, i, count(x.device, 6, 3, 4)),
    "a middle axis": lambda x, i: assign(x, (slice(None), i - 3), count(x.device, 6, 1)),
    "axes apart": lambda x, i: assign(x, (i, slice(None), i), count(x.device, 6, 3)),
    "beside a mask": lambda x, i: assign(x, (i[:3] == 2, i[:, None]), count(x.device, 6, 2, 4)),
    "index_put": lambda x, i: x.index_put((i.cpu(),), count(x.device, 6, 1, 4)),
    "index_copy": lambda x, i: x.index_copy(-1, i, count(x.device, 3, 3, 6)),
    "scatter": lambda x, i: x.scatter(1, i.view(1, 3, 2) // 2, count(x.device, 2, 4, 3)),
    "scatter_": lambda x, i: x.scatter_(-1, i.expand(3, 3, 6), count(x.device, 3, 3, 6)),
}


@pytest.mark.parametrize("name", WRITES)
def test_the_last_write_counts_in_any_order_of_scattering(name):
    def program(device):
        return WRITES[name](-count(device, 3, 3, 4), torch.tensor(ROWS).to(device))

    torch.tpu.synchronize()
    with torch.tpu.capture() as programs:
        assert_close(program("tpu").cpu(), program("cpu"))
    # The CPU plugin happens to write in order, so look for the choice of the last writer too.
    assert any("stablehlo.maximum" in program.stablehlo() for program in programs)


def test_gradients_pass_a_write():
    def program(device):
        values = count(device, 6).requires_grad_()
        written = assign(torch.zeros(3, device=device), torch.tensor(ROWS).to(device), values)
        return written._version, torch.autograd.grad(written.square().sum(), values)

    assert_close(program("tpu"), program("cpu"), check_device=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int16, torch.bool, torch.complex64])
def test_new_memory_is_filled(dtype):
    def program(device):
        x = torch.ones(2, dtype=dtype, device=device)
        made = x.new_empty(3), torch.empty_like(x), x.new_empty_strided((2, 2), (1, 2))
        return *made, x.resize_(5)

    assert_close(program("tpu"), program("cpu"), check_device=False, equal_nan=True)


@pytest.mark.parametrize("device", ["cpu", "tpu"])
def test_what_has_no_order_is_refused(device):
    x, index = torch.ones(1, 1, 2, device=device), torch.zeros(1, 1, 2, device=device).long()
    for call in (lambda: x.put(index, x), lambda: functional.max_unpool1d(x, index, 2)):
        with pytest.raises(RuntimeError, match="does not have a deterministic implementation"):
            call()
    assert x.put(index, x, accumulate=True).tolist() == [[[3, 1]]]
