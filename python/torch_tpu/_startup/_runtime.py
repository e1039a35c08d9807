"""Opens the device on its first use, and applies the settings to it."""

import atexit
import sys
import threading
import warnings
from collections.abc import Callable

import torch

from torch_tpu import _C, _core, _patches
from torch_tpu._cache import _disk_cache
from torch_tpu._core import header
from torch_tpu._patches import _late_errors
from torch_tpu._reports import _dump, _location, _recompiles
from torch_tpu._startup import _launch, _platform, _settings

_SLOW_START_SECONDS = 30.0

_lock = threading.RLock()
_is_configured = False
_is_open = False
_watcher: Callable[[str], None] | None = None
_programs: _dump.Dump | None = None


def is_open() -> bool:
    return _is_open and not _core.is_forked()


def configure() -> None:
    """Applies the environment's settings, once, so that they never undo the program's own."""
    global _is_configured, _programs
    if _is_configured:
        return
    with _lock:
        if _is_configured:
            return
        _core.disable(_settings.disabled(_core.optimizations()))
        _core.set_kernel_writer()
        if folder := _settings.dump_folder():
            _programs = _dump.Dump(folder)
        _core.set_mode(_settings.eager_mode())
        _core.set_bounding(_settings.bounding())
        if _settings.check_nans():
            _core.check("tt_set_check_nans", True)
            keep_forward_tracebacks()
        topics = sum(_core.LOG_TOPICS.get(topic, 0) for topic in _settings.log_topics())
        _C.set_log_topics(topics | header.TT_LOG_WARNINGS | _recompiles.TOPICS | _dump_topic())
        atexit.register(_before_exit)
        _is_configured = True


def _dump_topic() -> int:
    return header.TT_LOG_PROGRAMS if _programs else 0


def open_device() -> None:
    """Does nothing if the device is open. After a failure it may be called again."""
    global _is_open
    if _core.is_forked():
        raise RuntimeError(
            'The "tpu" device cannot be used in a process that was forked after it was opened. '
            "Start the process with multiprocessing's 'spawn' method."
        )
    if _is_open:
        return
    with _lock:
        if _is_open:
            return
        _settings.validate()
        configure()
        plugin = _platform.choose_plugin()
        if plugin.is_libtpu:
            _launch.prepare_libtpu()
        notice = threading.Timer(_SLOW_START_SECONDS, _explain_slow_start, [plugin])
        notice.start()
        try:
            _core.open_device(*plugin, _disk_cache.open_for_device(), _launch.own_gpu())
        finally:
            notice.cancel()
            notice.join()
        _patches.apply_once_open()
        _is_open = True
        _describe_plugin(_core.device_info())


def _explain_slow_start(plugin: _platform.Plugin) -> None:
    advice = _launch.advice_on_a_slow_start() if plugin.is_libtpu else ""
    _settings.say(f"still waiting for {plugin.path.name} to open its device. {advice}".strip())


def _describe_plugin(info: _core.DeviceInfo) -> None:
    if info.platform == "cpu" and _settings.platform() != "cpu":
        _settings.say('the "tpu" device is running on XLA\'s CPU plugin, not on a TPU')
    if info.api_version > _platform.NEWEST_TESTED_API:
        major, minor = info.api_version
        _settings.say(
            f"the plugin has PJRT API {major}.{minor}, which is newer than any that torchtpu was "
            "tested with. If it refuses programs, install libtpu 0.0.55 or an older plugin."
        )


def keep_forward_tracebacks() -> None:
    """Has autograd note each node's forward line, which is where a NaN in backward is reported."""
    if not torch.is_anomaly_enabled():
        torch.set_anomaly_enabled(True, False)


def log(message: str) -> None:
    _settings.say(f"{message} [{_location.user_location()}]")


def watch_work(watcher: Callable[[str], None] | None) -> None:
    """Passes on the messages of include/torchtpu_check.h, in place of the log. None ends both."""
    global _watcher
    _watcher = watcher
    _C.set_log_topics((header.TT_LOG_WORK if watcher else 0) | _dump_topic())


@_location.hidden_from_dynamo
def on_log_event(topic: int, message: str) -> None:
    if topic == header.TT_LOG_PROGRAMS and _programs:
        _programs.write(message)
    elif topic == header.TT_LOG_WARNINGS:
        warnings.warn(message, stacklevel=2)
    elif _watcher:
        _watcher(message)
    elif topic & _recompiles.TOPICS:
        _recompiles.take_event(topic, message)
    else:
        log(message)


def _before_exit() -> None:
    """Reports a late error and lets compiles reach the disk cache, unless Ctrl-C ended the run."""
    crash = getattr(sys, "last_value", None)
    try:
        if not isinstance(crash, KeyboardInterrupt):
            _late_errors.report_at_exit(has_crashed=crash is not None)
            _core.check("tt_finish_compiles")
    finally:
        _C.set_log_topics(0)  # no calls into a dying interpreter
