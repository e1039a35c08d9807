"""What `import torch` does: registers the device if it has been asked for, and else waits for that.

A registered device is PyTorch's accelerator, which changes CPU programs too. So while we wait,
PyTorch knows nothing of it, and each way to name it leads to `import torch_tpu`. For that import to
run, the package is out of sys.modules. Modules that load meanwhile must not import it by accident.
"""

import contextlib
import ctypes
import dis
import functools
import importlib
import importlib.abc
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

import torch

from torch_tpu import _adapters
from torch_tpu._reports import _location
from torch_tpu._startup import _platform, _settings

_PARSER = "_ZN3c106DeviceC1ERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"
_NAMING_OPCODES = ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")

# Puts PyTorch back as it was.
_undo = contextlib.ExitStack()


def autoload() -> None:
    """Never raises."""
    try:
        if _settings.names_a_platform() or _is_torchrun_told() or _platform.find_chips().number:
            importlib.import_module("torch_tpu._loader").load()
            return
        _wait()
    except Exception as error:
        _settings.say(f'the "tpu" device is not available: {error}')
        stop_waiting()
        for name in [name for name in sys.modules if name.startswith("torch_tpu.")]:
            del sys.modules[name]
    del sys.modules["torch_tpu"]


def stop_waiting() -> None:
    _undo.close()


@_location.hidden_from_dynamo
def ask() -> None:
    """Registers the device, or raises ImportError."""
    importlib.import_module("torch_tpu")


def _is_torchrun_told() -> bool:
    """Its --nproc-per-node takes a device's name."""
    words = " ".join(sys.orig_argv).replace("=", " ").replace("_", "-")
    return " --nproc-per-node tpu " in words


def _wait() -> None:
    _watch_device_names()
    _watch_the_module()
    _watch_back_end_names()
    torch.serialization.register_package(18, lambda _: None, _before_restoring)
    for owner in (torch.Tensor, torch.nn.Module, torch.nn.utils.rnn.PackedSequence):
        _lend(owner, "tpu", _move)
    _lend(torch.Tensor, "is_tpu", False)
    _adapters.register_early()


def _lend(owner: object, name: str, value: object) -> None:
    """Sets an attribute until the device is registered."""
    original = vars(owner).get(name)
    setattr(owner, name, value)

    @_undo.callback
    def give_back() -> None:
        if original is None:
            delattr(owner, name)
        elif vars(owner)[name] is value:  # or else another library has wrapped ours
            setattr(owner, name, original)


@_location.hidden_from_dynamo
def _move(self: Any, *args: Any, **kwargs: Any) -> Any:
    ask()
    return self.tpu(*args, **kwargs)


def _before_restoring(_storage: object, location: str) -> None:
    if location.partition(":")[0] == "tpu":
        ask()


@ctypes.CFUNCTYPE(None)  # type: ignore[untyped-decorator]
@_location.hidden_from_dynamo
def _on_device_name() -> None:
    """An exception cannot pass through PyTorch's parser, which goes on to refuse the name."""
    try:
        ask()
    except Exception as error:
        _settings.say(f'the "tpu" device is not available: {error}')


def _watch_device_names() -> None:
    """The reason is in bridge/device_names.c."""
    watcher = ctypes.CDLL(str(Path(__file__).parents[1] / "libdevice_names.so"))
    parser = ctypes.CDLL(torch._C.__file__)[_PARSER]
    watcher.watch_device_names(_PARSER.encode(), parser, _on_device_name)
    _undo.callback(watcher.stop_watching_device_names)


def _is_probing(frame: FrameType) -> bool:
    """Whether a library is merely looking, with hasattr or getattr, for devices that it knows."""
    code = frame.f_code
    if dis.opname[code.co_code[frame.f_lasti]] in _NAMING_OPCODES:
        return False
    if frame.f_globals.get("__name__", "").partition(".")[0] == "torch":
        return "tpu" in code.co_consts  # otherwise it is looking up a name that it was given
    return "-packages" in code.co_filename


class _ModuleFinder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """For `import torch.tpu`."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name == "torch.tpu" else None

    def exec_module(self, module: ModuleType) -> None:
        del sys.modules[module.__name__]  # the real one takes its place
        ask()


def _watch_the_module() -> None:
    look_up = torch.__getattr__

    @_location.hidden_from_dynamo
    def look_up_or_ask(name: str) -> Any:
        if name == "tpu" and not _is_probing(sys._getframe(1)):
            ask()
        return vars(torch)[name] if name in vars(torch) else look_up(name)

    _lend(torch, "__getattr__", look_up_or_ask)
    sys.meta_path.append(_ModuleFinder())


def _watch_back_end_names() -> None:
    """For init_process_group("tpu_dist")."""
    if not torch.distributed.is_available():
        return
    parse = torch.distributed.Backend.__new__

    @functools.wraps(parse)
    def ask_and_parse(cls: Any, name: Any) -> Any:
        if isinstance(name, str) and "tpu" in name.lower():
            ask()
        return parse(cls, name)

    _lend(torch.distributed.Backend, "__new__", staticmethod(ask_and_parse))
