"""The `mode` and `options` of torch.compile."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Self

from torch.fx import GraphModule

# They choose among Inductor's strategies, and XLA has one.
_MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")

# Google's options that have nothing to do here. docs/compile.md says why.
_IDLE_OPTIONS = (
    "async_compile",
    "bounded_dynamism",
    "bucket_size",
    "dynamic_async_compile",
    "num_dynamic_buckets",
    "num_lookahead_buckets",
    "serializable",
)
_OPTIONS = ("custom_module_name", "debug_callback", "name", *_IDLE_OPTIONS)


@dataclasses.dataclass
class TpuCompileDebug:
    """The graphs of one compilation, under Google's names. torch.tpu.capture() gives StableHLO."""

    pre_autograd_fx_code: list[str] = dataclasses.field(default_factory=list)
    pre_autograd_fx_readable: list[str] = dataclasses.field(default_factory=list)
    post_autograd_fx_forward_code: list[str] = dataclasses.field(default_factory=list)
    post_autograd_fx_forward_readable: list[str] = dataclasses.field(default_factory=list)
    post_autograd_fx_backward_code: list[str] = dataclasses.field(default_factory=list)
    post_autograd_fx_backward_readable: list[str] = dataclasses.field(default_factory=list)

    def add(self, stage: str, module: GraphModule) -> None:
        getattr(self, f"{stage}_code").append(module.code)
        getattr(self, f"{stage}_readable").append(module.print_readable(print_output=False))


@dataclasses.dataclass(frozen=True)
class Options:
    name: str
    debug_callback: Callable[[TpuCompileDebug], object] | None

    @classmethod
    def parse(cls, mode: str | None, options: Mapping[str, Any]) -> Self:
        if mode is not None and mode not in _MODES:
            raise ValueError(f"Unknown mode {mode!r}. The modes are: {', '.join(_MODES)}.")
        for option in options:
            if option not in _OPTIONS:
                raise ValueError(
                    f'Unknown option {option!r} for the "tpu" back end. '
                    f"The options are: {', '.join(sorted(_OPTIONS))}."
                )
        callback = options.get("debug_callback")
        if callback is not None and not callable(callback):
            raise TypeError(f"The option 'debug_callback' must be callable, not {callback!r}.")
        name = options.get("name") or options.get("custom_module_name") or "compiled"
        return cls(str(name), callback)
