"""The parts of include/torchtpu.h that Python calls. A call releases the GIL."""

import ctypes
import functools
import itertools
import os
from collections.abc import Callable, Iterable
from ctypes import POINTER, byref, c_bool, c_char_p, c_double, c_int, c_int64, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

import torch

from torch_tpu import _splices

LIBRARY_PATH = Path(__file__).with_name("libtorchtpu.so")

LOG_TOPICS = {"compiles": 1, "cuts": 2}
OP_CHANGES, PROGRAM_CHANGES, SUSPECTS, WORK, PROGRAMS = 4, 8, 16, 32, 64  # the other topics
_COUNTERS = ("ops", "launches", "compiles", "memory_hits", "disk_hits")

_INTERRUPTED = 10

# By TtCode. Any other code is a RuntimeError.
_EXCEPTIONS: dict[int, type[Exception]] = {
    2: ValueError,
    3: TypeError,
    4: IndexError,
    5: NotImplementedError,
    6: torch.linalg.LinAlgError,  # type: ignore[attr-defined]
    7: torch.OutOfMemoryError,
    8: NotImplementedError,
}


class _Options(ctypes.Structure):
    _fields_ = (
        ("plugin_path", c_char_p),
        ("is_libtpu", c_bool),
        ("cache", c_void_p),
        ("gpu", c_int),
    )


class _CacheOptions(ctypes.Structure):
    _fields_ = (
        ("folder", c_char_p),
        ("most_bytes", c_int64),
        ("is_shared", c_bool),
        ("bucket_socket", c_int),
    )


class _CacheUsage(ctypes.Structure):
    _fields_ = (("entries", c_int64), ("bytes", c_int64), ("is_writable", c_bool))


class _DeviceInfo(ctypes.Structure):
    _fields_ = (
        *((name, c_char_p) for name in ("platform", "kind", "version")),
        ("api_major", c_int),
        ("api_minor", c_int),
        ("memory_bytes", c_int64),
    )


class _Place(ctypes.Structure):
    _fields_ = (
        ("id", c_int64),
        ("coordinates", c_int64 * 4),
        ("coordinate_count", c_int),
        ("slice_size", c_int),
    )


class _Chips(ctypes.Structure):
    _fields_ = (("count", c_int), ("name", c_char_p), ("devices_per_chip", c_int))


class _Estimate(ctypes.Structure):
    _fields_ = (
        *(
            (f"{name}_bytes", c_int64)
            for name in ("peak", "argument", "output", "temporary", "memory")
        ),
        ("flops", c_double),
        ("bytes_accessed", c_double),
        ("estimated_cycles", c_double),
        ("estimated_seconds", c_double),
        ("collectives", c_int64),
        ("overlapped_collectives", c_int64),
        *((f"{name}_seconds", c_double) for name in ("least", "matrix", "memory_bound")),
    )


class _Target(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char * 16),
        ("chip", c_char_p),
        ("device_count", c_int),
        ("memory_bytes", c_int64),
    )


class _Export(ctypes.Structure):
    _fields_ = (("cpu_text", c_void_p), ("tpu_text", c_void_p), ("checks", c_void_p))


class _ModelTensor(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("sizes", POINTER(c_int64)),
        ("rank", c_int),
        ("dtype", c_int),
        ("bytes", c_int64),
    )


class _ModelInfo(ctypes.Structure):
    _fields_ = (
        ("inputs", POINTER(_ModelTensor)),
        ("outputs", POINTER(_ModelTensor)),
        ("input_count", c_int),
        ("output_count", c_int),
    )


_Logger = ctypes.CFUNCTYPE(None, c_int, c_char_p)
_STATUS = c_void_p
_OUT_HANDLE = POINTER(c_void_p)

# The result type, then the argument types.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "tt_status_code": (c_int, _STATUS),
    "tt_status_message": (c_char_p, _STATUS),
    "tt_status_free": (None, _STATUS),
    "tt_text_free": (None, c_void_p),
    "tt_cache_open": (_STATUS, POINTER(_CacheOptions), _OUT_HANDLE),
    "tt_cache_usage": (_STATUS, c_void_p, POINTER(_CacheUsage)),
    "tt_cache_clear": (_STATUS, c_void_p),
    "tt_cache_release": (None, c_void_p),
    "tt_open": (_STATUS, POINTER(_Options)),
    "tt_is_forked": (c_bool,),
    "tt_device_info": (_STATUS, POINTER(_DeviceInfo)),
    "tt_find_chips": (_Chips, c_char_p, c_char_p),
    "tt_declare_chips": (None, c_char_p, c_int),
    "tt_set_mode": (_STATUS, c_int),
    "tt_set_check_nans": (_STATUS, c_bool),
    "tt_set_bounding": (None, c_int),
    "tt_mark_dynamic": (None, c_int64, c_int64),
    "tt_mode": (c_int,),
    "tt_check_nans": (c_bool,),
    "tt_is_open": (c_bool,),
    "tt_is_tracing": (c_bool,),
    "tt_optimization_label": (c_char_p, c_int),
    "tt_disable": (None, c_int),
    "tt_cut_label": (c_char_p, c_int),
    "tt_end_backward": (_STATUS,),
    "tt_end_step": (_STATUS,),
    "tt_step_was_undone": (c_bool,),
    "tt_synchronize": (_STATUS,),
    "tt_poll": (_STATUS, POINTER(c_bool)),
    "tt_finish_compiles": (_STATUS,),
    "tt_lost_storages": (c_int, c_void_p, c_int),
    "tt_report_failures": (_STATUS, c_bool),
    "tt_fail_at_exit": (None,),
    "tt_precompile_for": (_STATUS, c_char_p, c_char_p, c_char_p, c_void_p),
    "tt_assume_accelerator": (None,),
    "tt_uses_stock_kernels": (c_bool,),
    "tt_clear_programs": (None,),
    "tt_stats": (None, c_void_p),
    "tt_reset_stats": (None,),
    "tt_set_logger": (None, c_int, _Logger),
    "tt_capture_begin": (_STATUS, _OUT_HANDLE),
    "tt_capture_end": (_STATUS, c_void_p),
    "tt_capture_count": (c_int, c_void_p),
    "tt_capture_program": (c_void_p, c_void_p, c_int),
    "tt_capture_release": (None, c_void_p),
    "tt_program_release": (None, c_void_p),
    "tt_program_text": (_STATUS, c_void_p, c_char_p, _OUT_HANDLE),
    "tt_compile_for": (_STATUS, c_char_p, c_char_p, c_char_p, POINTER(_Estimate)),
    "tt_device_place": (_STATUS, POINTER(_Place)),
    "tt_world_add_groups": (_STATUS, POINTER(c_int64), c_int),
    "tt_collectives_flush": (_STATUS,),
    "tt_promise_agreement": (None, c_int),
    "tt_check_target": (_STATUS, c_char_p),
    "tt_drop_data": (_STATUS,),
    "tt_capture_other_bytes": (c_int64, c_void_p, c_int),
    "tt_program_text_at": (_STATUS, c_void_p, c_int, _OUT_HANDLE),
    "tt_describe_target": (_STATUS, c_char_p, POINTER(_Target)),
    "tt_list_target": (c_bool, c_int, POINTER(_Target)),
    "tt_itemize_for": (_STATUS, c_char_p, c_char_p, c_char_p, POINTER(_Estimate), _OUT_HANDLE),
    "tt_export_begin": (_STATUS, _OUT_HANDLE),
    "tt_export_end": (_STATUS, c_void_p, POINTER(_Export)),
    "tt_model_load": (_STATUS, c_char_p, _OUT_HANDLE),
    "tt_model_release": (None, c_void_p),
    "tt_model_info": (POINTER(_ModelInfo), c_void_p),
    "tt_model_run": (_STATUS, c_void_p, _OUT_HANDLE, _OUT_HANDLE),
}

_loggers: list[object] = []  # another thread may still be inside one that was replaced


class DeviceInfo(NamedTuple):
    platform: str
    kind: str
    version: str
    api_version: tuple[int, int]
    memory_bytes: int


class CacheUsage(NamedTuple):
    entries: int
    size: int
    is_writable: bool


class Chips(NamedTuple):
    """The TPUs of a machine."""

    number: int  # of devices
    name: str | None
    devices_per_chip: int


class Target(NamedTuple):
    name: str
    chip: str
    devices: int
    memory_bytes: int  # what the programs of one device may have


class ExportTexts(NamedTuple):
    cpu: str
    tpu: str
    checks: str


@functools.cache
def library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(LIBRARY_PATH))
    except OSError as error:
        raise ImportError(
            f"cannot load torchtpu's core: {error}. Reinstall, or in a checkout run `make build`."
        ) from error


@functools.cache
def _function(name: str) -> Callable[..., Any]:
    function = library()[name]
    function.restype, *function.argtypes = _SIGNATURES[name]
    return function


def call(name: str, *args: object) -> Any:
    """Calls a function that cannot fail."""
    return _function(name)(*args)


def check(name: str, *args: object) -> None:
    """Calls a function that returns a TtStatus, and raises its failure."""
    status = _function(name)(*args)
    # Python has run the handler of Ctrl-C by now, so that one did not raise.
    while status and call("tt_status_code", status) == _INTERRUPTED:
        call("tt_status_free", status)
        status = _function(name)(*args)
    if status:
        exception = _EXCEPTIONS.get(call("tt_status_code", status), RuntimeError)
        message = _decode(call("tt_status_message", status))
        call("tt_status_free", status)
        raise exception(message)


def _decode(text: bytes | None) -> str:
    return (text or b"").decode(errors="replace")


def open_cache(folder: Path, most_bytes: int, is_shared: bool, bucket_socket: int) -> int:
    cache = c_void_p()
    options = _CacheOptions(os.fsencode(folder), most_bytes, is_shared, bucket_socket)
    check("tt_cache_open", byref(options), byref(cache))
    return cache.value or 0


def cache_usage(cache: int) -> CacheUsage:
    usage = _CacheUsage()
    check("tt_cache_usage", cache, byref(usage))
    return CacheUsage(usage.entries, usage.bytes, usage.is_writable)


def open_device(plugin: Path, is_libtpu: bool, cache: int | None, gpu: int) -> None:
    """Takes over the cache."""
    try:
        check("tt_open", byref(_Options(os.fsencode(plugin), is_libtpu, cache, gpu)))
    except Exception:
        call("tt_cache_release", cache)
        raise


def is_forked() -> bool:
    return bool(call("tt_is_forked"))


def device_info() -> DeviceInfo:
    info = _DeviceInfo()
    check("tt_device_info", byref(info))
    return DeviceInfo(
        _decode(info.platform),
        _decode(info.kind),
        _decode(info.version),
        (info.api_major, info.api_minor),
        info.memory_bytes,
    )


def device_place() -> tuple[int, list[int], int]:
    """The device's id and coordinates within its slice, and how many devices that has."""
    place = _Place()
    check("tt_device_place", byref(place))
    return place.id, place.coordinates[: place.coordinate_count], place.slice_size


def add_groups(groups: torch.Tensor) -> None:
    """Each row is a group, and together they hold every rank."""
    ranks = (c_int64 * groups.numel())(*groups.flatten().tolist())
    check("tt_world_add_groups", ranks, groups.shape[1])


def find_chips(pci_folder: Path, device_folder: Path) -> Chips:
    chips = call("tt_find_chips", os.fsencode(pci_folder), os.fsencode(device_folder))
    return Chips(chips.count, _decode(chips.name) or None, chips.devices_per_chip)


def poll() -> bool:
    """Launches pending work, and tells whether all work has finished."""
    is_idle = c_bool()
    check("tt_poll", byref(is_idle))
    return is_idle.value


@functools.cache
def _labels(function: str) -> tuple[str, ...]:
    labels = map(_function(function), itertools.count())
    return tuple(_decode(label) for label in itertools.takewhile(bool, labels))


def lost_addresses() -> set[int]:
    """Of the storages whose values were lost to an error."""
    if not (count := call("tt_lost_storages", None, 0)):
        return set()
    addresses = (c_void_p * count)()
    call("tt_lost_storages", addresses, count)
    return set(filter(None, addresses))


def optimizations() -> tuple[str, ...]:
    return _labels("tt_optimization_label")


def disable(names: Iterable[str]) -> None:
    """Switches these optimisations off, and all others on."""
    call("tt_disable", sum({1 << optimizations().index(name) for name in names}))


@functools.cache
def _stats_type() -> type[ctypes.Structure]:
    class Stats(ctypes.Structure):
        _fields_ = (
            *((name, c_int64) for name in _COUNTERS),
            ("compile_seconds", c_double),
            ("cuts", c_int64 * len(_labels("tt_cut_label"))),
        )

    return Stats


def stats() -> dict[str, Any]:
    raw = _stats_type()()
    call("tt_stats", byref(raw))
    result = {name: getattr(raw, name) for name in (*_COUNTERS, "compile_seconds")}
    result["cuts"] = {
        label: n for label, n in zip(_labels("tt_cut_label"), raw.cuts, strict=True) if n
    }
    return result


def set_logger(topics: int, log: Callable[[str], None]) -> None:
    logger = _Logger(lambda _topic, message: log(_decode(message)))
    _loggers.append(logger)
    call("tt_set_logger", topics, logger)


def begin_capture() -> int:
    capture = c_void_p()
    check("tt_capture_begin", byref(capture))
    return capture.value or 0


def end_capture(capture: int) -> list[int]:
    """Releases the capture, and returns its programs for the caller to release."""
    try:
        check("tt_capture_end", capture)
        count = call("tt_capture_count", capture)
        return [call("tt_capture_program", capture, index) for index in range(count)]
    finally:
        call("tt_capture_release", capture)


def program_text(program: int, target: str | None) -> str:
    text = c_void_p()
    check("tt_program_text", program, None if target is None else target.encode(), byref(text))
    return _take_text(text) if target is None else _splices.retarget(_take_text(text), target)


def program_text_in_bfloat16(program: int, target: str) -> str:
    """As if it had been recorded under the matmul precision "medium"."""
    text, medium = c_void_p(), 2
    check("tt_program_text_at", program, medium, byref(text))
    return _splices.retarget(_take_text(text), target)


def _take_text(text: c_void_p) -> str:
    try:
        return _decode(ctypes.string_at(text))
    finally:
        call("tt_text_free", text)


def begin_export() -> int:
    trace = c_void_p()
    check("tt_export_begin", byref(trace))
    return trace.value or 0


def end_export(trace: int) -> ExportTexts:
    texts = _Export()
    check("tt_export_end", trace, byref(texts))
    cpu, tpu, checks = map(_take_text, (texts.cpu_text, texts.tpu_text, texts.checks))
    return ExportTexts(_splices.retarget(cpu, "cpu"), _splices.retarget(tpu, "tpu"), checks)


def precompile_for(text: str, target: str, libtpu: Path, cache: int) -> None:
    check("tt_precompile_for", text.encode(), target.encode(), os.fsencode(libtpu), cache)


def compile_for(text: str, target: str, libtpu: Path) -> dict[str, Any]:
    """The TPU compiler's figures by name, with None for those that it did not give."""
    estimate = _Estimate()
    check("tt_compile_for", text.encode(), target.encode(), os.fsencode(libtpu), byref(estimate))
    return _figures(estimate)


def itemize_for(
    text: str, target: str, libtpu: Path
) -> tuple[dict[str, Any], list[tuple[float, str]]]:
    """Also gives the seconds and the location of each kernel."""
    estimate, costs = _Estimate(), c_void_p()
    arguments = text.encode(), target.encode(), os.fsencode(libtpu)
    check("tt_itemize_for", *arguments, byref(estimate), byref(costs))
    lines = (line.partition(" ") for line in _take_text(costs).splitlines())
    return _figures(estimate), [(float(seconds), place) for seconds, _, place in lines]


def _figures(estimate: _Estimate) -> dict[str, Any]:
    figures = {field[0]: getattr(estimate, field[0]) for field in _Estimate._fields_}
    return {name: None if value < 0 else value for name, value in figures.items()}


def _target(raw: _Target) -> Target:
    return Target(_decode(raw.name), _decode(raw.chip), raw.device_count, raw.memory_bytes)


def describe_target(name: str) -> Target:
    raw = _Target()
    check("tt_describe_target", name.encode(), byref(raw))
    return _target(raw)


def targets() -> list[Target]:
    """By chip, and then by size."""
    found: list[Target] = []
    while call("tt_list_target", len(found), byref(raw := _Target())):
        found.append(_target(raw))
    return found
