"""Takes nested arguments and results apart into arrays and a hashable form.

Dynamo traces these functions and takes a form for a constant, which it cannot do with a TreeSpec.
"""

import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

Form = tuple[Any, ...]

_classes = types.SimpleNamespace()


class ArrayType(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    is_number: bool = False  # a Python number, the weakest in type promotion


def is_wide(dtype: torch.dtype) -> bool:
    """Whether JAX has it only in its 64-bit mode."""
    return dtype in (torch.int64, torch.uint64, torch.float64, torch.complex128)


def take_apart(value: Any, is_array: Callable[[Any], bool], out_arrays: list[Any]) -> Form:
    if is_array(value):
        out_arrays.append(value)
        return ("array",)
    if isinstance(value, dict):
        return ("dict", tuple(value), take_apart(tuple(value.values()), is_array, out_arrays))
    if isinstance(value, (tuple, list)):
        items = tuple([take_apart(item, is_array, out_arrays) for item in value])
        plain = list if isinstance(value, list) else tuple
        return ("sequence", type(value) if hasattr(value, "_fields") else plain, items)
    if isinstance(value, (int, float)):
        value = fixed(value)
    # 1 == 1.0 == True and 0.0 == -0.0, and a kernel can tell each from the others.
    return ("value", value, repr(value) if isinstance(value, (int, float)) else None)


def put_together(form: Form, arrays: Iterator[Any]) -> Any:
    if form[0] == "array":
        return next(arrays)
    if form[0] == "dict":
        return dict(zip(form[1], put_together(form[2], arrays), strict=True))
    if form[0] == "sequence":
        items = [put_together(item, arrays) for item in form[2]]
        kind = getattr(_classes, form[1]) if isinstance(form[1], str) else form[1]
        return kind(items) if kind is list or kind is tuple else kind(*items)
    return form[1]


def with_classes_by_name(form: Form) -> Form:
    """Dynamo cannot use a class that it finds in a constant."""
    if form[0] == "dict":
        return ("dict", form[1], with_classes_by_name(form[2]))
    if form[0] != "sequence":
        return form
    kind = f"class_{id(form[1])}"
    setattr(_classes, kind, form[1])
    return ("sequence", kind, tuple(map(with_classes_by_name, form[2])))


def matching(form: Form, value: Any) -> list[Any]:
    """What the value has in the places of the form's arrays. None stands for a whole branch."""
    if form[0] == "array":
        return [value]
    if form[0] == "dict":
        return matching(form[2], value and [value.get(key) for key in form[1]])
    if form[0] == "sequence":
        pairs = zip(form[2], [None] * len(form[2]) if value is None else value, strict=True)
        return [leaf for inner, item in pairs for leaf in matching(inner, item)]
    return []


def fixed(number: Any) -> Any:
    """Under torch.compile a number may be symbolic, while a kernel is traced for one value."""
    if not torch.compiler.is_compiling() and not isinstance(number, torch.SymInt):
        return number
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    return guard_scalar(number)
