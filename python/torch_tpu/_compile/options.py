"""The `mode` and `options` of torch.compile."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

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
_OPTIONS = ("custom_module_name", "name", *_IDLE_OPTIONS)


@dataclasses.dataclass(frozen=True)
class Options:
    name: str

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
        return cls(str(options.get("name") or options.get("custom_module_name") or "compiled"))
