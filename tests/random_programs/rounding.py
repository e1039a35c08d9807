"""Random programs in which one rounding decides the answer.

They use values twice, with masks, huge and tiny magnitudes, cancellation and gradients. Errors grow
without limit in such a program, so its results cannot be held to the CPU's. Instead each op in
Strict is held to the CPU's answer for the same operands, and Fused to Strict, exactly. That is fair
because every sum on the way has two terms, and so no order. A long sum only ends a program.
"""

import random
import warnings

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

PRELUDE = '''\
import torch
import torch.nn.functional as F

def make(kind, rows, dtype, seed):
    """Two columns of ordinary numbers, of which some are then made extreme."""
    generator = torch.Generator().manual_seed(seed)
    x, draws = torch.randn(2, rows, 2, generator=generator, dtype=torch.float64)
    if kind == "mask":
        return (x > 0).to(device)
    limits = torch.finfo(dtype)
    if kind == "positive":
        x = x.abs()
    elif kind == "wide":
        x = x * 40
    elif kind in ("huge", "tiny"):
        x = x.sign() * (limits.max if kind == "huge" else limits.tiny) ** draws.sigmoid()
    elif kind == "special":
        specials = x.new_tensor([0, -0.0, 1, limits.min, torch.inf, -torch.inf, torch.nan])
        x = torch.where(draws > 0, specials[torch.randint(7, x.shape, generator=generator)], x)
    return x.to(dtype).to(device)
'''
_COMPILED_PRELUDE = compile(PRELUDE, "<prelude>", "exec")

_KINDS = ("plain", "plain", "positive", "positive", "wide", "huge", "tiny", "special")
# Less than a vector, vectors and a rest, and enough for the code generator of large programs.
_ROWS = (*(3,) * 2, *(37,) * 17, 33_001)
_DTYPES = (*("float32",) * 7, "bfloat16", "float16", "float64")
_NUMBERS = ("0.1", "3.0", "255.0", "96**-0.5", "-1.7", "1e4", "1e-20", "1e20")

# In these, a, b and c are earlier values, m is a mask, and k is a number.
_STEPS = (
    *("{a} + {b}", "{a} - {b}", "{a} * {b}", "{a} / {b}") * 4,
    *("{a} * {k}", "{a} + {k}", "{a} / {k}", "{k} - {a}", "{a} * {m}", "{a} * {a}") * 2,
    *("{a}.exp()", "{a}.log()", "{a}.sqrt()", "{a}.rsqrt()", "{a}.reciprocal()") * 2,
    *("-{a}", "{a}.abs()", "{a}.relu()", "{a}.tanh()", "{a}.sigmoid()", "{a}.log1p()"),
    *("{a}.expm1()", "{a}.erf()", "{a} ** 2.2", "{a}.deg2rad()"),
    "{a} * torch.ones_like({a})",
    "{a} + torch.zeros_like({a})",
    "{a} + torch.ones_like({a})",
    "{m}.to({a}.dtype) / {k}",
    "torch.where({m}, {a}, {b})",
    "torch.where({a} > {b}, {a}, {c})",
    "torch.maximum({a}, {b})",
    "{a}.masked_fill({m}, torch.finfo({a}.dtype).min)",
    "{a}.flip(0)",
    "{a}.roll(1, 1)",
    "{a}.t().contiguous().t()",
    "torch.cat([{a}[:, :1], {b}[:, 1:]], 1)",
    "{a}.bfloat16().to({a}.dtype)",
    "{a}.sum(1, keepdim=True).expand(-1, 2)",
    "{a}.mean(1, keepdim=True).expand(-1, 2)",
    "{a} - {a}.detach().amax(1, keepdim=True)",
    "{a} - {a}.detach().min()",
    "{a} - {a}.detach()",
    "{a} - {a}.flip(0).flip(0).detach().amin(0)",
    "{a} / ({a}.sum(1, keepdim=True) + 1e-20)",
    "{a} / {b} / {b}",
    "({a} + {b}) - {b}",
    "{a}.softmax(1)",
    "{a}.log_softmax(1)",
)
_ENDINGS = (
    "{a}[:37].softmax(0)",
    "{a}[:37].log_softmax(0)",
    "{a}.relu().sum(0)",
    "F.cross_entropy({a}, {m}[:, 0].long(), reduction='none')",
)


def generate(seed):
    """Returns the program's lines. It leaves lists of `results` and of `endings`."""
    rng = random.Random(seed)
    rows, dtype, has_gradients = rng.choice(_ROWS), rng.choice(_DTYPES), rng.random() < 0.4
    inputs = ["x0", "x1", "x2"]
    lines = [f"m = make('mask', {rows}, None, {4 * seed})"]
    for index, name in enumerate(inputs, 1):
        made = f"make('{rng.choice(_KINDS)}', {rows}, torch.{dtype}, {4 * seed + index})"
        lines.append(f"{name} = {made}{'.requires_grad_()' * has_gradients}")
    names, unused = list(inputs), []

    def fill(template):
        recent = names[-3:] * 3 + names
        picks = {"a": rng.choice(names[-2:] * 4 + names), "b": rng.choice(recent)}
        picks["c"] = rng.choice(recent)
        used = {name for hole, name in picks.items() if f"{{{hole}}}" in template}
        unused[:] = [name for name in unused if name not in used]
        return template.format(**picks, m="m", k=f"({rng.choice(_NUMBERS)})")

    for index in range(rng.randint(6, 16)):
        lines.append(f"v{index} = {fill(rng.choice(_STEPS))}")
        names.append(f"v{index}")
        unused.append(f"v{index}")
    # Few are kept, since some rewrites need a value that has one user.
    kept = sorted({*unused, rng.choice(names)})
    lines.append(f"results = [{', '.join(kept)}]")
    lines.append(f"endings = [{fill(rng.choice(_ENDINGS))}]")
    if has_gradients:
        lines.append("roots = [x0, *(each for each in results if each.requires_grad)]")
        seeds = f"[{rng.choice(['torch.ones_like(x0)', 'x1.detach()'])}] * len(roots)"
        wanted = f"[{', '.join(inputs)}]"
        lines.append(
            f"results += torch.autograd.grad(roots, {wanted}, {seeds}, materialize_grads=True)"
        )
    return lines


def find_faults(seeds):
    """Yields a report for each program that goes wrong, which is a script that shows the fault."""
    for seed in seeds:
        lines = generate(seed)
        with warnings.catch_warnings(action="ignore"):
            fault = _check(lines)
        if fault:
            yield "\n".join([f"# Seed {seed}: {fault}", PRELUDE, 'device = "tpu"', *lines])


def run(lines, mode):
    """Returns the results and the endings. Nothing else is still held when they are computed."""
    scope = {"device": "tpu"}
    exec(_COMPILED_PRELUDE, scope)
    with torch.tpu.set_eager_mode(mode):
        exec("\n".join(lines), scope)
        groups = [[each.detach() for each in scope[name]] for name in ("results", "endings")]
        scope.clear()
        return [[each.cpu() for each in group] for group in groups]


def _check(lines):
    with _AgainstCpu() as checker:
        strict_results, strict_endings = run(lines, "strict")
    if checker.faults:
        return f"in Strict, {checker.faults[0]}"
    results, endings = run(lines, "fused")
    for index, (ours, right) in enumerate(zip(results, strict_results, strict=True)):
        if fault := _difference(ours, right, 0):
            return f"in Fused against Strict, results[{index}] {fault}"
    if fault := _difference(endings[0], strict_endings[0], _slack(strict_endings[0], 1)):
        return f"in Fused against Strict, endings[0] {fault}"
    return None


def _difference(ours, right, slack):
    ours, right = ours.double(), right.double()
    is_close = (ours == right) | (ours.isnan() & right.isnan()) | ((ours - right).abs() <= slack)
    if is_close.all():
        return None
    place = tuple((~is_close).nonzero()[0].tolist())
    return f"at {list(place)} is {ours[place].item()!r}, not {right[place].item()!r}"


def _slack(right, scale):
    """For a function that each side approximates. Half types compute in float32 and round once."""
    eps = torch.finfo(right.dtype).eps * (2 if right.itemsize == 2 else 32)
    finite = (right.double().abs() + scale).nan_to_num(0, 0)
    return eps * finite + torch.finfo(right.dtype).tiny


# Every other op must give the CPU's very number. The values are the sizes of the terms that cancel.
_APPROXIMATE = {
    **dict.fromkeys(("exp", "expm1", "log", "log1p", "sqrt", "rsqrt", "pow"), lambda *_: 0),
    **dict.fromkeys(("tanh", "sigmoid", "sigmoid_backward", "_softmax", "sum"), lambda *_: 0),
    **dict.fromkeys(("erf", "_log_softmax"), lambda *_: 1),
    "tanh_backward": lambda grad, _: grad.double().abs(),
    "_softmax_backward_data": lambda grad, *_: grad.double().abs().sum(1, keepdim=True),
    "_log_softmax_backward_data": lambda grad, *_: grad.double().abs().sum(1, keepdim=True),
}


class _AgainstCpu(TorchDispatchMode):
    """Repeats each op on the CPU, from the device's own operands."""

    def __init__(self):
        super().__init__()
        self.faults = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [each for each in tree_leaves(args) if isinstance(each, torch.Tensor)]
        if (
            func.is_view
            or "device" in kwargs
            or not any(each.device.type == "tpu" for each in tensors)
        ):
            return func(*args, **kwargs)
        copies = tree_map_only(torch.Tensor, torch.Tensor.cpu, args)
        result, expected = func(*args, **kwargs), func(*copies, **kwargs)
        ours, right = tree_leaves(result)[0].cpu(), tree_leaves(expected)[0]
        slack = 0
        if scale := _APPROXIMATE.get(func.overloadpacket.__name__):
            slack = _slack(right, scale(*copies))
        elif right.is_floating_point() and right.dtype != torch.float16:
            slack = torch.finfo(right.dtype).tiny * (ours == 0).double()  # subnormals are flushed
        if fault := _difference(ours, right, slack):
            self.faults.append(f"{func} {fault}")
        return result
