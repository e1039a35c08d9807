"""Foreach ops, fused optimizers and loss scaling."""

import functools

import pytest
import torch

SHAPES = [(3, 4), (), (0, 2), (5,)]
SCALARS = [2, -0.5, 3, 0.25]


def tensors(seed, device, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    made = [(torch.rand(shape, generator=generator) * 4 + 1).to(device, dtype) for shape in SHAPES]
    return [made[0].t(), *made[1:]]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, check_device=False, equal_nan=True)


def calls(device, dtype):
    y, z = tensors(1, device, dtype), tensors(2, device, dtype)
    for name in ("add", "sub", "mul", "div", "pow", "maximum", "clamp_max"):
        yield from ((name, [operand], {}) for operand in (2, SCALARS, y))
    for name in ("add", "mul", "div"):
        yield name, [torch.tensor(3, device=device)], {"alpha": 2} if name == "add" else {}
    yield "mul", [torch.tensor(0.3)], {}
    yield "sub", [y], {"alpha": 3}
    for name in ("addcmul", "addcdiv"):
        yield from ((name, [y, z, value], {}) for value in (2, SCALARS, torch.tensor(SCALARS)))
    yield from (("lerp", [y, weight], {}) for weight in (0.75, SCALARS, z))
    yield from ((name, [], {}) for name in ("sqrt", "neg", "sign", "round", "lgamma"))


def attempt(function, *arguments, **options):
    try:
        return function(*arguments, **options)
    except RuntimeError:
        return None


@pytest.mark.parametrize(
    ("dtype", "suffix"), [(torch.float32, ""), (torch.bfloat16, "_"), (torch.int32, "_")]
)
def test_every_form_matches_the_cpu(dtype, suffix):
    def run(device):
        return {
            f"{index} {name}": attempt(
                getattr(torch, f"_foreach_{name}{suffix}"), tensors(0, device, dtype), *rest, **more
            )
            for index, (name, rest, more) in enumerate(calls(device, dtype))
        }

    assert_same(run("tpu"), run("cpu"))


def test_reductions_and_copies_match_the_cpu():
    def run(device):
        x = tensors(0, device)
        zeroed, copied = tensors(1, device), tensors(2, device, torch.bfloat16)
        torch._foreach_zero_(zeroed)
        torch._foreach_copy_(copied, x)
        norms = torch._foreach_norm(x), torch._foreach_norm(copied, 1, dtype=torch.float32)
        return *norms, torch._foreach_max(x[:2]), torch._foreach_pow(0.9, x), zeroed, copied

    assert_same(run("tpu"), run("cpu"))


def test_a_list_is_one_op_and_sees_its_own_writes():
    x = torch.ones(3, device="tpu")
    others = [x + 1, x + 2]
    before = torch.tpu.stats()["ops"]
    torch._foreach_mul_([x, x], others)
    assert torch.tpu.stats()["ops"] == before + 1
    assert x.tolist() == [6, 6, 6]


def test_bad_lists_raise_and_write_nothing():
    x = [torch.ones(2, device="tpu"), torch.ones(3, device="tpu")]
    for other, message in (
        (x[:1], "same number of tensors"),
        ([1], "same number of elements as scalar list"),
        ([x[0], x[0]], "must match the size"),
        (x[0], "expected to be 0 dim"),
    ):
        with pytest.raises(RuntimeError, match=message):
            torch._foreach_mul_(x, other)
    with pytest.raises(RuntimeError, match="must match the size"):
        torch._foreach_add_(x, [x[0], x[0]])
    assert x[0].tolist() == [1, 1]


OPTIMIZERS = {
    "adam": functools.partial(torch.optim.Adam, amsgrad=True, maximize=True),
    "adamw": torch.optim.AdamW,
    "sgd": functools.partial(torch.optim.SGD, momentum=0.9, dampening=0.2),
    "nesterov": functools.partial(torch.optim.SGD, momentum=0.9, nesterov=True),
    "adagrad": functools.partial(torch.optim.Adagrad, lr_decay=0.1),
}


@pytest.mark.parametrize("form", ["foreach", "fused"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_schedules_of_every_hyperparameter_compile_nothing(name, form):
    def train(device):
        parameters = [x.contiguous() for x in tensors(0, device)]
        optimizer = OPTIMIZERS[name](parameters, **{form: True})
        compiles = []
        for step in range(1, 8):
            optimizer.param_groups[0].update(
                lr=0.1 / step,
                weight_decay=0.01 * step,
                momentum=0.9 - 0.01 * step,
                betas=(0.9 - 0.01 * step, 0.999 - 0.001 * step),
            )
            for parameter, gradient in zip(parameters, tensors(step, "cpu"), strict=True):
                parameter.grad = (gradient - 3).contiguous().to(device)
            optimizer.step()
            torch.tpu.synchronize()
            compiles.append(torch.tpu.stats()["compiles"])
        return parameters, compiles

    parameters, compiles = train("tpu")
    assert compiles[-1] == compiles[2]
    assert_same(parameters, train("cpu")[0])


@pytest.mark.parametrize("name", ["adamw", "sgd", "adagrad"])
def test_gradient_scaler_skips_an_overflow_and_grows(name):
    def train(device):
        weight = tensors(0, device)[3].requires_grad_()
        optimizer = OPTIMIZERS[name]([weight], lr=torch.tensor(0.1), fused=True)
        scaler = torch.amp.GradScaler(device, init_scale=256.0, growth_interval=2)
        history = []
        for factor in (1, float("inf"), 1, 1, float("nan"), 1):
            optimizer.zero_grad()
            scaler.scale(weight.square().sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
            history.append((weight.detach().clone(), weight.grad.clone(), scaler.get_scale()))
        return history

    assert_same(train("tpu"), train("cpu"))
