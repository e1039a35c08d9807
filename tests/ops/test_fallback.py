"""The boxed kernel's checks, traces, and the CPU fallback behind them."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from torch_tpu import _C

pytestmark = pytest.mark.filterwarnings("ignore::torch_tpu._ops._fallback.FallbackWarning")

# No rule will ever cover these, so they always take the fallback.
library = torch.library.Library("cpu_only", "DEF")


def cpu_only(schema, tags=()):
    def define(kernel):
        library.define(kernel.__name__ + schema, tags=tags)
        library.impl(kernel.__name__, kernel, "CPU")
        return getattr(torch.ops.cpu_only, kernel.__name__)

    return define


@cpu_only("(Tensor x, Tensor?[] others, float scale) -> (Tensor, Tensor[], int)")
def mixed(x, others, scale):
    return (x * scale).t(), [other + 1 for other in others if other is not None], x.stride(0)


@cpu_only("(Tensor x, *, Tensor(a!) out) -> Tensor(a!)")
def twice(x, *, out):
    return torch.cat([x, x], out=out)


@cpu_only("(Tensor x, Tensor count) -> Tensor")
def counting(x, count):
    count += 1
    return x + count


@cpu_only("(Tensor(a) x) -> Tensor(a)")
def tail(x):
    return x[1:]


@cpu_only("(Tensor like, Device device, Generator? generator=None) -> Tensor")
def noise(like, device, generator=None):
    return torch.rand(like.shape, device=device, generator=generator)


@cpu_only("(Tensor like) -> Tensor", tags=[torch.Tag.nondeterministic_seeded])
def default_noise(like):
    return torch.rand(like.shape)


def numbers(*shape):
    return torch.arange(torch.Size(shape).numel(), dtype=torch.float32).reshape(shape)


def fallbacks(name):
    return torch.tpu.stats()["fallbacks"].get(name, 0)


def test_the_fallback_can_be_an_error():
    x = numbers(3).to("tpu")
    with pytest.raises(NotImplementedError, match="cpu_only::tail"):
        tail(x)
    assert_close((x + 1).cpu(), numbers(3) + 1)


@pytest.mark.usefixtures("allow_fallback")
class TestFallback:
    def test_is_counted_and_keeps_strides(self, mode):
        def program(device):
            x = numbers(4, 6).to(device)[::2] + 1
            return mixed(x[:, 1:], [x, None, x[0]], 0.5)

        before = fallbacks("cpu_only::mixed")
        actual = program("tpu")
        assert actual[0].device.type == actual[1][1].device.type == "tpu"
        assert_close(actual, program("cpu"), check_device=False, check_stride=True)
        assert fallbacks("cpu_only::mixed") == before + 1

    def test_writes_to_out_tensors(self):
        x, empty, base = numbers(2).to("tpu"), torch.empty(0, device="tpu"), numbers(8).to("tpu")
        assert twice(x, out=empty) is empty
        twice(x, out=base[::2])
        assert empty.tolist() == [0, 1, 0, 1]
        assert base.tolist() == [0, 1, 1, 3, 0, 5, 1, 7]

    def test_sees_aliases_and_undeclared_writes(self):
        x = numbers(3).to("tpu")
        assert counting(x, x[2]).tolist() == [3, 4, 6]
        assert x.tolist() == [0, 1, 3]

    def test_returns_real_views(self):
        x = numbers(3).to("tpu")
        tail(x).neg_()
        assert x.tolist() == [0, -1, -2]

    @pytest.mark.parametrize("draw", [lambda x: noise(x, x.device), default_noise])
    def test_draws_from_the_device_generator(self, draw):
        x = numbers(16).to("tpu")
        torch.manual_seed(1)
        host_state = torch.get_rng_state()
        first, second = draw(x).cpu(), draw(x).cpu()
        assert torch.equal(torch.get_rng_state(), host_state)
        torch.tpu.manual_seed(1)
        assert torch.equal(draw(x).cpu(), first) and not torch.equal(first, second)

    def test_covers_dtypes_that_the_device_lacks(self):
        with warnings.catch_warnings(action="ignore"):  # ComplexHalf is experimental
            host = torch.complex(numbers(2, 3), -numbers(2, 3)).chalf()
            moved = host.to("tpu")
            moved[0] = moved[1] + moved[0]
        host[0] = host[1] + host[0]
        assert_close(moved.cfloat().cpu(), host.cfloat())

    def test_is_counted_once_inside_a_trace(self):
        traced = _C.Traced("noisy", lambda x: default_noise(x) + 1)
        before = fallbacks("cpu_only::default_noise")
        first, second = (traced([numbers(8).to("tpu")])[0].cpu() for _ in range(2))
        assert not torch.equal(first, second)
        assert fallbacks("cpu_only::default_noise") == before + 2


def test_tensors_on_the_host_are_refused():
    x = numbers(3).to("tpu")
    for call in (
        lambda: x + numbers(3),
        lambda: torch.cat([x, numbers(3)]),
        lambda: torch.neg(x, out=numbers(3)),
        lambda: torch.tensor(1.0).add_(x[0]),
        lambda: F.conv1d(x[None], numbers(1, 1, 2)),
    ):
        with pytest.raises(RuntimeError, match="same device|should be the same"):
            call()


def test_tensors_on_the_host_are_accepted_where_cuda_accepts_them():
    def program(device):
        x = numbers(3, 2).to(device)
        x[torch.tensor([2, 0])] = torch.tensor(7.0)
        both = torch._foreach_mul([x, torch.tensor(3.0)], 2)
        assert both[1].is_cpu
        scaled = torch._foreach_addcmul([x], [x], [x], torch.tensor([0.5]))
        return x[torch.tensor([1, 1])], x * torch.tensor(2.0, dtype=torch.float64), both, scaled

    assert_close(program("tpu"), program("cpu"), check_device=False)


def test_foreach_writes_are_seen_by_autograd():
    x = numbers(3).to("tpu").requires_grad_()
    loss = (x * x).sum()
    with torch.no_grad():
        torch._foreach_add_([x], 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("is_threaded", [False, True])
def test_backward_runs_on_any_thread(is_threaded):
    x = numbers(3).to("tpu").requires_grad_()
    loss, seed = (x * x).sum(), torch.ones((), device="tpu")
    assert not torch.autograd.is_multithreading_enabled()
    with torch.autograd.set_multithreading_enabled(is_threaded):
        loss.backward(seed)
    assert_close(x.grad.cpu(), 2 * numbers(3))


class TestTraced:
    def test_runs_python_once_for_a_signature(self, mode):
        calls = []

        def function(x, count, scale, nothing):
            calls.append(x.shape)
            return x * scale + count, [x.t(), nothing], count + 1

        traced = _C.Traced("affine", function)
        for host, count in [(numbers(2, 3), 1), (numbers(2, 3) + 5, 1), (numbers(2, 3), 2)]:
            x = host.to("tpu")
            result, view, nothing, following = traced([x, count, 0.5, None])
            assert_close(result.cpu(), host * 0.5 + count)
            assert view.data_ptr() == x.data_ptr()
            assert nothing is None and following == count + 1
        assert len(calls) == 2

    def test_writes_to_its_arguments(self):
        traced = _C.Traced("add_into", lambda target, source: target.add_(source))
        x = numbers(2, 2).to("tpu")
        for _ in range(2):
            traced([x[0], x[1]])
        assert x.tolist() == [[4, 7], [2, 3]]

    def test_draws_anew_on_each_call(self):
        traced = _C.Traced("noise", torch.rand_like)
        x = numbers(16).to("tpu")
        torch.manual_seed(2)
        drawn = [traced([x])[0].cpu() for _ in range(2)]
        torch.manual_seed(2)
        assert_close(drawn, [torch.rand_like(x).cpu() for _ in range(2)])

    def test_calls_a_function_that_reads_a_value(self):
        traced = _C.Traced("scale", lambda x: x * x[-1].item())
        for start in (1, 2):
            host = numbers(3) + start
            assert_close(traced([host.to("tpu")])[0].cpu(), host * host[-1])

    def test_passes_errors_on(self):
        traced = _C.Traced("pair", lambda x: x.view(2) + 1)
        with pytest.raises(RuntimeError, match="invalid for input of size 3"):
            traced([numbers(3).to("tpu")])
        with pytest.raises(TypeError, match="not str"):
            traced(["text"])
        assert traced([numbers(2).to("tpu")])[0].tolist() == [1, 2]


@pytest.mark.filterwarnings("ignore")
def test_a_promotion_to_complex32_is_left_to_the_cpu(allow_fallback):
    assert (torch.ones(2).half().to("tpu") * 1j).dtype == torch.complex32
