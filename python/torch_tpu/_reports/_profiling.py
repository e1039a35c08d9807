"""What bridge/profiler.cpp calls: the names of modules, and the plugin's own trace."""

import dataclasses
import json
import os
import socket
import sys
import tempfile
import time
import weakref
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

from torch import nn

from torch_tpu._reports import _location
from torch_tpu._startup import _settings

# Kineto reads its configuration by lines, with "#" and "=" as syntax, so ours goes as hex.
_MARK = "torchtpu:"
_MODULE_CALL = nn.Module._call_impl.__code__

_module_paths: dict[int, tuple[weakref.ref[nn.Module], str]] = {}


@dataclasses.dataclass
class Config:
    host_tracer_level: int = 2
    device_tracer_level: int = 1
    python_tracer_level: int = 0
    run_dir: str | None = None
    worker_rank: str | None = None
    advanced: dict[str, bool | int | str] = dataclasses.field(default_factory=dict)

    def encode(self) -> str:
        return _MARK + json.dumps(dataclasses.asdict(self)).encode().hex()

    @staticmethod
    def decode(text: str) -> "Config":
        if not text.startswith(_MARK):
            return Config()
        return Config(**json.loads(bytes.fromhex(text.removeprefix(_MARK))))


# ---- Modules. Hooks would be simpler, but would make torch.compile compile again. ----


def running_modules(frame: FrameType | None) -> Iterator[nn.Module]:
    while frame is not None:
        if frame.f_code is _MODULE_CALL:
            yield frame.f_locals["self"]
        frame = frame.f_back


def _path_of(module: nn.Module, callers: Iterator[nn.Module]) -> str:
    if not _is_known(module):
        caller = next(callers, None)
        prefix = "" if caller is None else f"{_path_of(caller, callers)}/"
        if not _is_known(module):
            for path, part in module.named_modules(prefix=prefix + type(module).__name__):
                if not _is_known(part):
                    _module_paths[id(part)] = weakref.ref(part), path
    return _module_paths[id(module)][1]


def _is_known(module: nn.Module) -> bool:
    return id(module) in _module_paths and _module_paths[id(module)][0]() is module


@_location.hidden_from_dynamo
def running_module() -> str:
    """The innermost module that this thread is in, such as "Net.blocks.0.qkv"."""
    modules = running_modules(sys._getframe().f_back)
    innermost = next(modules, None)
    return "" if innermost is None else _path_of(innermost, modules)


# ---- The plugin's trace ----


def _varint(number: int) -> bytes:
    number &= 2**64 - 1
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(number: int, value: int | bytes) -> bytes:
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    return _varint(number << 3 | 2) + _varint(len(value)) + value


def _advanced_entry(key: str, value: bool | int | str) -> bytes:
    if isinstance(value, str):
        typed = _field(1, value.encode())
    else:
        typed = _field(2 if isinstance(value, bool) else 3, value)
    return _field(1, key.encode()) + _field(2, typed)


def begin(text: str) -> bytes:
    """Gives the tracer's options, as a serialized tensorflow.ProfileOptions."""
    _module_paths.clear()
    config = Config.decode(text)
    version, enable_hlo_proto, advanced_configuration = 5, 7, 12
    fields: list[tuple[int, int | bytes]] = [
        *enumerate(
            (config.host_tracer_level, config.device_tracer_level, config.python_tracer_level), 2
        ),
        (version, 1),
        (enable_hlo_proto, True),
        *((advanced_configuration, _advanced_entry(*item)) for item in config.advanced.items()),
    ]
    return b"".join(_field(*field) for field in fields)


def xprof_path(folder: Path, worker_rank: str | None, suffix: str) -> Path:
    """Where XProf looks for this process's trace. Makes the folders."""
    session = _settings.profile_session() or time.strftime("%Y_%m_%d_%H_%M_%S")
    rank = worker_rank or os.environ.get("RANK")
    stem = socket.gethostname() + (f"_{rank}" if rank else "")
    path = folder / "plugins" / "profile" / session / f"{stem}{suffix}"
    repeats = 1
    while path.exists():
        repeats += 1
        path = folder / "plugins" / "profile" / f"{session}_{repeats}" / path.name
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _save(config: Config, trace: bytes) -> None:
    chosen = config.run_dir or _settings.profile_folder()
    if not trace:
        if chosen:
            _settings.say(f"this platform makes no device trace, so {chosen} gets no XPlane file")
        return
    folder = Path(chosen or tempfile.mkdtemp(prefix="torchtpu-profile-"))
    xprof_path(folder, config.worker_rank, ".xplane.pb").write_bytes(trace)
    if not chosen:
        _settings.say(f"to see the device's trace, run: xprof {folder}")


def end(text: str, trace: bytes, failure: str, is_cut_short: bool) -> None:
    """Never raises, or the rest of the profile would be lost too."""
    if is_cut_short:
        _settings.say("the profile was too long, and shows only the start of the device's work")
    try:
        if not failure:
            _save(Config.decode(text), trace)
    except (OSError, ValueError) as error:
        failure = str(error)
    if failure:
        _settings.say(f"the device's trace was not saved: {failure}")
