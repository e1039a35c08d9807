"""Google's class for the back end of torch.compile."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from torch_tpu._compile.backend import compile_graph
from torch_tpu._compile.options import TpuCompileDebug

__all__ = ["TpuBackend", "TpuCompileDebug"]


class TpuBackend:
    """The same as backend="tpu". With `debug`, `debug_records` gains one item for each graph."""

    def __init__(
        self, debug: bool = False, dynamism: bool = False, enable_serialization: bool = True
    ) -> None:
        self.debug_records: list[TpuCompileDebug] = []
        self._options = {"debug_callback": self.debug_records.append} if debug else {}

    def __call__(
        self, module: GraphModule, example_inputs: Sequence[Any], **keywords: Any
    ) -> Callable[..., Any]:
        options = self._options | (keywords.pop("options", None) or {})
        return compile_graph(module, example_inputs, options=options, **keywords)
