"""Random programs that run at several sizes, so that they are bounded and their values padded.

Uploads are padded with NaN, or with all bits set. Every statement names sizes only by the shapes of
its tensors, and computes on small whole numbers, so that each order and each index has one right
answer. Results that round, such as a softmax, are only compared.
"""

import random
import warnings

import torch

_PRELUDE = """\
import torch
from torch.nn import functional

def make(shape, dtype, seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(-3, 6, shape, generator=generator).to(dtype).to(device)

def places(size, shape, seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(size, shape, generator=generator).to(device)

def gradient(function, x):
    x = x.detach().float().requires_grad_()
    y = function(x)
    return torch.autograd.grad(y, x, make(y.shape, y.dtype, 0))[0]
"""
_SHAPES = ("a,", "b,", "a, b", "b, a", "a, 3", "2, b", "b, b", "a, b, 2", "a, 2, b", "b, 4, a")
_DTYPES = ("float32", "float32", "float32", "int64", "int32", "float64")
_LARGEST_VALUE = 4096
_MAX_ELEMENTS = 1 << 14
_PROGRAMS_PER_BATCH = 5

# x and y are tensors, d and e axes of x, n a small number, s a seed, and o an order of x's axes.
_FUNCTIONS = (
    *("{x}.sum({d})", "{x}.sum()", "{x}.amax({d}, keepdim=True)", "{x}.amin(({d}, {e}))"),
    *("{x}.cumsum({d})", "{x}.cummax({d}).values", "{x}.sort(dim={d}, stable=True).values"),
    *("{x} @ {x}.mT", "{x}.mT @ {x}", "{x} @ {y}", "{x} + {y}", "{x} * {y}", "{x}.abs() - {n}"),
    *("torch.where({x} > 1, {x}, {y})", "{x} - {x}.amax({d}, keepdim=True)"),
    *("{x}.permute({o})", "{x}.flatten()", "{x}.flatten({d}, {e})", "{x}.reshape({x}.shape[::-1])"),
    *("{x}.permute({o}).reshape(-1, {x}.size({d}))", "{x}.reshape({y}.shape)"),
    *("{x}.unsqueeze({d}).expand(*{x}.shape[:{d}], {n}, *{x}.shape[{d}:]).clone()",),
    *("{x}.narrow({d}, {n}, {x}.size({d}) - {n})", "{x}.select({d}, -{n})", "{x}[..., ::2]"),
    *("{x}.narrow({d}, {x}.size({d}) // 2, {x}.size({d}) // 2)", "{x}[:-{n}]", "{x}[-{n}:]"),
    *("torch.cat([{x}, {y}], {d})", "torch.cat([{x}, {x}.narrow({d}, 0, 1), {x}], {d})"),
    *("torch.stack([{x}, {x} + 1], {d})", "{x}.flip({d})", "{x}.roll({n}, {d})", "{x}.tril()"),
    *("functional.pad({x}, ({n}, 1), value=7)", "{x}.repeat_interleave(2, {d})"),
    "{x}.index_select({d}, places({x}.size({d}), (b,), {s}))",
    "{x}.gather({d}, places({x}.size({d}), {x}.shape, {s}))",
    "{x}[places(len({x}), (a, 2), {s})]",
    "{x}.scatter_add({d}, places({x}.size({d}), {x}.shape, {s}), {x})",
    "{x}.index_add({d}, places({x}.size({d}), ({x}.size({d}),), {s}), {x})",
    "{x} + torch.arange({x}.size(-1), device=device)",
    "functional.max_pool1d({x}.float(), 2)",
    "functional.conv1d({x}.float(), make((2, {x}.size(-2), 3), torch.float32, {s}), padding=1)",
)
_OTHER_FUNCTIONS = (
    *("{x}.argmax({d})", "{x}.argmin()", "{x}.argsort(dim={d}, descending=True, stable=True)"),
    *("({x} > 0).sum({d})", "({x} > -4).all({d}).int()", "({x} > 5).any().int()"),
    *("{x}.topk(2, {d}).values", "{x}.diagonal()", "{x}.to(torch.int64)"),
)
_WRITES = (
    *("{x}.narrow({d}, 1, {x}.size({d}) - 2).add_({n})", "{x}.select({d}, -1).fill_({n})"),
    *("{x}.add_({y}.clone())", "{x}[places(len({x}), (2,), {s})] = {n}", "{x}.mT.mul_(2)"),
    *("{x}.masked_fill_({x} > 2, -{n})", "{x}[..., 1::2] = {x}[..., :1].clone()"),
)
_ROUNDED = (
    *("{x}.float().softmax({d})", "{x}.float().mean({d})", "{x}.float().var({d})"),
    *("{x}.float().logsumexp({d})", "functional.layer_norm({x}.float(), {x}.shape[{d}:])"),
)


def _run(lines, sizes, device):
    scope = {"device": device, "a": sizes[0], "b": sizes[1]}
    exec(_PRELUDE + "\n".join(lines), scope)
    return {name: value for name, value in scope.items() if isinstance(value, torch.Tensor)}


def choose_sizes(seed):
    """Mostly within one pair of bounds, with a step beyond them, and some equal by chance."""
    choose = random.Random(seed).randint
    sizes = [(choose(3, 8), choose(9, 16)) for _ in range(4)]
    return [*sizes, (choose(2, 12), choose(2, 20)), (choose(2, 12), choose(2, 20))]


def _statement(choose, tensors, number):
    names = [name for name in tensors if name.startswith("t")]
    kind = choose.choices(range(6), (2, 12, 3, 3, 2, 3))[0] if names else 0
    if kind == 0:
        shape, dtype = choose.choice(_SHAPES), choose.choice(_DTYPES)
        return f"t{number} = make(({shape}), torch.{dtype}, {choose.randrange(99)})"
    x, y = choose.choices(names, range(1, len(names) + 1), k=2)
    rank = tensors[x].dim()
    d, e = sorted(choose.randrange(max(rank, 1)) for _ in range(2))
    order = choose.sample(range(rank), rank)
    words = {"y": y, "d": d, "e": e, "o": order, "n": choose.randint(1, 2), "s": number}
    form = choose.choice((_FUNCTIONS, _OTHER_FUNCTIONS, _WRITES, _ROUNDED, _FUNCTIONS)[kind - 1])
    if kind == 5:
        return f"r{number} = gradient(lambda x: {form.format(x='x', **words)}, {x})"
    return ("", "t{} = ", "t{} = ", "", "r{} = ")[kind].format(number) + form.format(x=x, **words)


def _is_tame(tensor):
    return 0 < tensor.numel() <= _MAX_ELEMENTS and tensor.abs().max() <= _LARGEST_VALUE


def generate(seed, sizes):
    """Returns lines that PyTorch's CPU accepts at all of the sizes."""
    choose, lines, tensors = random.Random(seed), [], {}
    length = choose.randint(6, 14)
    while len(lines) < length:
        longer = [*lines, _statement(choose, tensors, len(lines))]
        try:
            outcomes = [_run(longer, each, "cpu") for each in sizes]
        except (RuntimeError, IndexError, TypeError, ValueError):
            continue
        if all(_is_tame(tensor) for outcome in outcomes for tensor in outcome.values()):
            lines, tensors = longer, outcomes[0]
    return lines


def _differences(lines, sizes, found):
    for name, expected in _run(lines, sizes, "cpu").items():
        tolerance = {} if name.startswith("r") else {"rtol": 0, "atol": 0}
        try:
            torch.testing.assert_close(found[name].cpu(), expected, **tolerance)
        except AssertionError as error:
            yield f"{name} at a, b = {sizes}: {' '.join(str(error).split())}"


def find_faults(seeds, modes):
    """Yields a report for each run that goes wrong. A batch of programs shares its sizes."""
    for start in range(0, len(seeds), _PROGRAMS_PER_BATCH):
        batch = seeds[start:][:_PROGRAMS_PER_BATCH]
        all_sizes = choose_sizes(batch[0])
        with warnings.catch_warnings(action="ignore"):
            programs = {seed: generate(seed, all_sizes) for seed in batch}
            for mode in modes:
                with torch.tpu.set_eager_mode(mode):
                    yield from _check_batch(programs, all_sizes, mode)


def _check_batch(programs, all_sizes, mode):
    for sizes in all_sizes:
        found = {seed: _run(lines, sizes, "tpu") for seed, lines in programs.items()}
        for seed, lines in programs.items():
            for fault in _differences(lines, sizes, found[seed]):
                heading = f"# Seed {seed} in {mode}, at the sizes {all_sizes}: {fault}"
                yield "\n".join([heading, _PRELUDE, *lines])
                break
