"""The kernels within a program's text.

The core holds each kernel as text for the platform that runs it. JAX writes another for every other
platform and chip, so that is asked for only when a program is printed for one.
"""

import re
import weakref
from collections.abc import Callable
from typing import Protocol

_SECTION = re.compile(r"^// kernel (\w+)\n(.*?)^// end of kernel\n", re.MULTILINE | re.DOTALL)


class Source(Protocol):
    name: str

    def definitions_for(self, target: str) -> str:
        """The target is "cpu", "cuda", "tpu" or a name such as "v6e-8"."""


sources: weakref.WeakValueDictionary[str, Source] = weakref.WeakValueDictionary()  # by symbol

# Ops in users' namespaces that do nothing but call a kernel, so that torch.compile may trace them.
kernel_ops: set[object] = set()


def section(symbol: str, definitions: str) -> str:
    return f"// kernel {symbol}\n{definitions}// end of kernel\n"


def retarget(text: str, target: str) -> str:
    def replace(match: re.Match[str]) -> str:
        source = sources.get(match[1])
        if source is None:
            raise RuntimeError(f"The kernel {match[1]} is no longer in memory. Run it again.")
        return section(match[1], source.definitions_for(target))

    return _SECTION.sub(replace, text)


def blame(text: str, compile_text: Callable[[str], object]) -> None:
    """Compiles a failed program's kernels one by one, and raises for the first that fails."""
    for symbol, definitions in _SECTION.findall(text):
        alone = definitions.replace(f'sym_name = "{symbol}"', 'sym_name = "main"')
        alone = alone.replace('sym_visibility = "private"', 'sym_visibility = "public"')
        try:
            compile_text(alone)
        except RuntimeError as error:
            name = getattr(sources.get(symbol), "name", symbol)
            raise type(error)(f"The TPU compiler rejects the kernel '{name}': {error}") from None
