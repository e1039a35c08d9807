"""What the three databases are turned into: subjects, each of which makes cases."""

import dataclasses
from collections.abc import Callable, Sequence

import torch
from torch.utils._pytree import tree_leaves

# These have cases of their own. `strides`, `fallback` and `tpu` judge what they ran.
FORMS = ("forward", "noncontiguous", "out", "inplace", "grad", "errors")
QUICK_CHECKS = (*FORMS, "strides", "fallback")
COSTLY_FORMS = ("gradgrad", "jvp", "compile")
CHECKS = (*QUICK_CHECKS, *COSTLY_FORMS, "tpu")


@dataclasses.dataclass
class Case:
    """One computation, which runs alike on the CPU and on the device."""

    check: str
    sample: int  # its number among the subject's samples
    describe: Callable[[], str]
    run: Callable  # takes a Placement, and returns a tree of results or a Backward
    canonical: Callable | None = None  # maps results that are not unique to something that is
    has_values: bool = True  # False where only dtypes and shapes are defined

    @property
    def compares_errors(self):
        """Whether an exception on the CPU is an answer to match, or just a case to leave out."""
        return self.check in ("errors", "inplace")


@dataclasses.dataclass
class Subject:
    """One entry of a database."""

    name: str
    dtypes: frozenset
    make_cases: Callable  # takes a dtype, the checks, and a function that picks from the samples
    decorators: Sequence = ()  # PyTorch's, which hold the entry's own tolerances


@dataclasses.dataclass
class Backward:
    """A backward pass that has not run yet, so that many can run as one."""

    outputs: list
    cotangents: list
    inputs: list

    @classmethod
    def of(cls, results, inputs):
        outputs = [each for each in tensors_in(results) if each.requires_grad]
        generator = torch.Generator().manual_seed(0)
        cotangents = [direction_like(output, generator) for output in outputs]
        return cls(outputs, cotangents, [each for each in tensors_in(inputs) if each.requires_grad])


def direction_like(output, generator):
    """Eighths are exact in every float type, so a run in float64 gets the same numbers."""
    real, imaginary = torch.randint(-8, 9, (2, *output.shape), generator=generator) / 8
    values = torch.complex(real, imaginary) if output.is_complex() else real
    return values.to(output.dtype).to(output.device)


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def dtype_name(dtype):
    return str(dtype).removeprefix("torch.")


def summarize(value):
    """A short form of an argument, such as float32[2, 3]."""
    if isinstance(value, torch.Tensor):
        text = f"{dtype_name(value.dtype)}{list(value.shape)}"
        is_strided = value.layout == torch.strided and not value.is_contiguous()
        return f"{text}/{list(value.stride())}" if is_strided else text
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(map(summarize, value))}]"
    return " ".join(repr(value).split())


def summarize_call(args, kwargs):
    named = [f"{name}={summarize(value)}" for name, value in kwargs.items()]
    return f"({', '.join([*map(summarize, args), *named])})"
