"""Runs graphs: node by node, or as a segment that the core has learned as one op."""

import re
import traceback
from collections.abc import Callable, Hashable, Sequence, Set
from typing import Any

from torch import Tensor
from torch._C import _get_dispatch_mode, _TorchDispatchModeKey
from torch.fx import GraphModule, Node

from torch_tpu import _C, _core
from torch_tpu._reports import _location

# A trace bakes in numbers and offsets. Past this many sets of them for the same shapes, they are a
# loop's counter, which eager ops take at run time.
_MAX_VARIANTS = 3
_FAKE = _TorchDispatchModeKey.FAKE
_FRAME = re.compile(r'File "(.*)", line (\d+).*(?:\n(?!\s*File ")\s*(.*))?')


def node_by_node(module: GraphModule) -> Callable[..., Any]:
    """The graph's function, whose errors name the op and the user's line."""
    forward = module.forward

    def run(*arguments: object) -> Any:
        try:
            return forward(*arguments)
        except Exception as error:
            _blame(error, module)
            raise

    return run


def _blame(error: Exception, module: GraphModule) -> None:
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    code = module.forward.__code__
    finished = next((frame.f_locals for frame in frames if frame.f_code is code), {})
    # Each node is a variable of the generated function, and the culprit's was never assigned.
    node = next((node for node in module.graph.nodes if node.name not in finished), None)
    if node is None or node.op != "call_function":
        return
    origin = origin_of(node)
    if len(error.args) == 1 and isinstance(error.args[0], str):
        error.args = (f"{error.args[0]} {origin}",)
    else:
        error.add_note(origin)


def origin_of(node: Node) -> str:
    return f"(in {getattr(node.target, '__name__', node.target)}{_line_of(node)})"


def _line_of(node: Node) -> str:
    frames = _FRAME.findall(node.stack_trace or "")
    if not frames:
        return ""
    file, line, source = next(
        (frame for frame in reversed(frames) if _location.is_users(frame[0])), frames[-1]
    )
    return f", compiled from {file}:{line}" + (f": {source}" if source else "")


class _SlicesMoved(Exception):
    """Stops a trace that would differ from an earlier one in the offsets of these arguments."""

    def __init__(self, positions: Set[int]) -> None:
        self.positions = positions


class _NeverSettles(Exception):
    """Stops the trace of a segment whose numbers or offsets keep changing."""


class _Tracer:
    """What the core calls to learn a segment. It keeps count, at no cost to the steady state."""

    def __init__(self, function: Callable[..., Any], copyable: Set[int]) -> None:
        self._function = function
        self._copyable = set(copyable)
        self._variants: dict[Hashable, list[list[object]]] = {}

    def __call__(self, *arguments: object) -> Any:
        if _core.call("tt_is_tracing"):
            self._admit(arguments)
        return self._function(*arguments)

    def _admit(self, arguments: Sequence[object]) -> None:
        shapes = tuple((x.shape, x.stride()) for x in arguments if isinstance(x, Tensor))
        baked = [x.storage_offset() if isinstance(x, Tensor) else x for x in arguments]
        variants = self._variants.setdefault(shapes, [baked])
        if baked in variants:
            return
        if moved := {index for index in self._copyable if baked[index] != variants[0][index]}:
            self._copyable -= moved
            raise _SlicesMoved(moved)
        if len(variants) == _MAX_VARIANTS:
            raise _NeverSettles
        variants.append(baked)


class Segment:
    """A run of device ops, recorded as one. A copy may stand in for a `copyable` argument."""

    def __init__(self, name: str, module: GraphModule, copyable: Set[int]) -> None:
        self._function = node_by_node(module)
        self._call: Callable[[list[Any]], Any] = _C.Traced(name, _Tracer(self._function, copyable))
        self._moving: list[int] = []

    def run(self, arguments: Sequence[Any]) -> Any:
        if _get_dispatch_mode(_FAKE):  # Dynamo tries each of DDP's buckets on fake tensors
            return self._function(*arguments)
        given = list(arguments)
        for position in self._moving:
            given[position] = given[position].clone()
        try:
            return self._call(given)
        except _SlicesMoved as moved:
            self._moving = sorted({*self._moving, *moved.positions})
        except _NeverSettles:
            function = self._function
            self._call = lambda values: function(*values)
        return self.run(arguments)
