"""torchvision. Rules in the core compute its ops, but it tells autocast about them only for the
devices that it knows."""

import functools
from typing import Any

import torch

_AUTOCAST = torch._C.DispatchKey.AutocastPrivateUse1  # type: ignore[attr-defined]
_OPS = ("nms", "roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool", "deform_conv2d")
_libraries: list[torch.library.Library] = []


def _is_narrow(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.itemsize < 4


def _in_float32(name: str, *arguments: Any) -> Any:
    """As on CUDA: coordinates need float32, and the result has the input's dtype."""

    def restore(result: torch.Tensor) -> torch.Tensor:
        return result.to(arguments[0].dtype) if result.is_floating_point() else result

    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(_AUTOCAST)):
        widened = [x.float() if _is_narrow(x) else x for x in arguments]
        results = getattr(torch.ops.torchvision, name)(*widened)
        return tuple(map(restore, results)) if isinstance(results, tuple) else restore(results)


def autocast_to_float32(_module: object) -> None:
    library = torch.library.Library("torchvision", "IMPL")
    for name in _OPS:
        library.impl(name, functools.partial(_in_float32, name), _AUTOCAST.name)
    _libraries.append(library)
