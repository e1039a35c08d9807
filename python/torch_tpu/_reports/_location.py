"""Finds the line of the user's program that an op, a cut or an error belongs to."""

import functools
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any, TypeVar, cast

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])

_PACKAGES = Path(__file__).parents[2]
_OUR_FOLDERS = tuple(
    f"{folder}{os.sep}"
    for folder in (Path(torch.__file__).parent, _PACKAGES / "torch_tpu", _PACKAGES / "torchtpu")
)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_TRACEBACK_ENTRY = re.compile(r'\s*File "(.*)", line (\d+)')


def hidden_from_dynamo(function: _Function) -> _Function:
    """For what runs inside an op, where Dynamo would take each new frame for the user's."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def user_location() -> str:
    """The innermost line outside PyTorch, this package and the standard library."""
    line = _innermost(_lines(sys._getframe()))
    node = torch._C._current_autograd_node()
    if node is None:
        return line or "an unknown line"

    # Backward runs on a thread of its own, while the user's thread waits in backward().
    line = line or _innermost(_lines(_frame_waiting_for_backward()))
    place = f"{line}, in {node.name()}" if line else node.name()
    metadata = cast(dict[str, list[str]], node.metadata)  # PyTorch's stub calls it a method
    entries = map(_TRACEBACK_ENTRY.match, reversed(metadata.get("traceback_", [])))
    forward_line = _innermost((entry[1], int(entry[2])) for entry in entries if entry)
    return f"{place}, the backward of {forward_line}" if forward_line else place


def own_line() -> str:
    """The innermost line of the user's own files, or failing that of an installed library."""
    lines = list(_lines(sys._getframe()))
    return _innermost(line for line in lines if is_own(line[0])) or _innermost(lines) or ""


def is_own(file: str) -> bool:
    return is_users(file) and "-packages" not in file and not file.startswith("<")


def _lines(frame: FrameType | None) -> Iterator[tuple[str, int]]:
    if frame is not None:
        yield from ((outer.f_code.co_filename, line) for outer, line in traceback.walk_stack(frame))


def _innermost(lines: Iterable[tuple[str, int]]) -> str | None:
    return next((f"{file}:{line}" for file, line in lines if is_users(file)), None)


@functools.lru_cache(maxsize=1024)
def is_users(file: str) -> bool:
    if file.startswith((*_OUR_FOLDERS, "<frozen ", "<eval_with_key>")):
        return False
    return not file.startswith(_STANDARD_LIBRARY) or "-packages" in file


def _frame_waiting_for_backward() -> FrameType | None:
    frames = sys._current_frames().values()
    return next((frame for frame in frames if frame.f_code.co_name == "_engine_run_backward"), None)
