"""A setting that changes at once, and changes back when used in a `with` or as a decorator."""

import functools
from collections.abc import Callable
from typing import Generic, ParamSpec, TypeVar

_T = TypeVar("_T")
_R = TypeVar("_R")
_P = ParamSpec("_P")


class Scoped(Generic[_T]):
    """Behaves as torch.set_grad_enabled does."""

    def __init__(self, read: Callable[[], _T], write: Callable[[_T], None], value: _T) -> None:
        self._read, self._write, self._value = read, write, value
        self._previous = read()
        write(value)

    def __enter__(self) -> None:
        self._write(self._value)

    def __exit__(self, *exception: object) -> None:
        self._write(self._previous)

    def __call__(self, function: Callable[_P, _R]) -> Callable[_P, _R]:
        self._write(self._previous)

        @functools.wraps(function)
        def scoped(*args: _P.args, **kwargs: _P.kwargs) -> _R:
            with Scoped(self._read, self._write, self._value):
                return function(*args, **kwargs)

        return scoped
