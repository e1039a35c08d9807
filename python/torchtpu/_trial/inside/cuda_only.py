"""Notes the script's imports of libraries that need CUDA."""

import ast
import builtins
import dataclasses
import sys
from pathlib import Path
from typing import Any

from torch_tpu._reports import _location

_ATTENTION = "torch.nn.functional.scaled_dot_product_attention or FlexAttention"
_KERNELS = "plain PyTorch, which XLA fuses, or a Pallas or Helion kernel"
ALTERNATIVES = {
    **dict.fromkeys(
        ("flash_attn", "flash_attn_interface", "xformers", "flashinfer", "sageattention"),
        _ATTENTION,
    ),
    **dict.fromkeys(
        ("triton", "cupy", "pycuda", "numba.cuda", "cutlass", "cuda", "liger_kernel"), _KERNELS
    ),
    **dict.fromkeys(
        ("mamba_ssm", "causal_conv1d"), "the plain PyTorch path of transformers' models"
    ),
    **dict.fromkeys(("apex", "transformer_engine"), "torch.autocast, torch.optim and torch.nn"),
    **dict.fromkeys(("auto_gptq", "awq"), "weights quantised by bitsandbytes or torchao"),
    **dict.fromkeys(("tensorrt", "torch_tensorrt"), "torch.compile or torch_tpu.export"),
    "deepspeed": "FSDP2",
    "nvidia.dali": "torch.utils.data.DataLoader",
    "pynvml": "torch.tpu.memory_stats",
}


@dataclasses.dataclass(frozen=True)
class Dependency:
    module: str
    location: str
    is_optional: bool  # the script catches a failure to import it


class _Missing:
    """Stands for a missing library and all that is in it, so that the check goes on until a
    call."""

    __all__ = ()

    def __init__(self, dependency: Dependency) -> None:
        self._dependency = dependency

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *_args: object, **_kwargs: object) -> Any:
        module, location = self._dependency.module, self._dependency.location
        raise ImportError(
            f"{module}, imported at {location}, needs CUDA. Use {ALTERNATIVES[module]}."
        )


def _is_guarded(file: str, line: int) -> bool:
    blocks = (x for x in ast.walk(ast.parse(Path(file).read_bytes())) if isinstance(x, ast.Try))
    return any(
        x.handlers and x.body[0].lineno <= line <= (x.body[-1].end_lineno or 0) for x in blocks
    )


def watch() -> list[Dependency]:
    """Gives a list that grows as the script imports them."""
    found: list[Dependency] = []
    original = builtins.__import__
    roots = {module.partition(".")[0] for module in ALTERNATIVES}

    @_location.hidden_from_dynamo
    def note(name: str, caller: Any, parts: Any) -> Dependency | None:
        paths = [f"{name}.{part}." for part in parts or ("",)]
        module = next((x for x in ALTERNATIVES if any(p.startswith(f"{x}.") for p in paths)), None)
        file, line = caller.f_code.co_filename, caller.f_lineno
        if not module or not _location.is_own(file):
            return None
        dependency = Dependency(module, f"{file}:{line}", _is_guarded(file, line))
        if dependency not in found:
            found.append(dependency)
        return dependency

    def import_module(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        is_suspect = not level and name.partition(".")[0] in roots
        dependency = note(name, sys._getframe(1), fromlist) if is_suspect else None
        try:
            return original(name, globals, locals, fromlist, level)
        except ImportError:
            if not dependency or dependency.is_optional:
                raise
            return _Missing(dependency)

    builtins.__import__ = import_module
    return found
