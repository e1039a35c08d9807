"""The parts of include/torchtpu.h that Python calls. A call releases the GIL."""

import ctypes
import functools
import os
import sys
import weakref
from collections.abc import Callable, Iterable
from ctypes import byref, c_bool, c_int64, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

import torch

from torch_tpu._core import header
from torch_tpu._core.header import TtCode
from torch_tpu._ops import _splices

LIBRARY_PATH = Path(__file__).parents[1] / "libtorchtpu.so"

LOG_TOPICS = {"compiles": header.TT_LOG_COMPILES, "cuts": header.TT_LOG_CUTS}

# Any other code is a RuntimeError.
_EXCEPTIONS: dict[int, type[Exception]] = {
    TtCode.VALUE_ERROR: ValueError,
    TtCode.TYPE_ERROR: TypeError,
    TtCode.INDEX_ERROR: IndexError,
    TtCode.NOT_IMPLEMENTED: NotImplementedError,
    TtCode.LINALG_ERROR: torch.linalg.LinAlgError,  # type: ignore[attr-defined]
    TtCode.OUT_OF_MEMORY: torch.OutOfMemoryError,
    TtCode.DECLINED: NotImplementedError,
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
    chips: int
    host_bytes_per_second: float


WORK_KINDS = tuple(kind.name.lower() for kind in header.TtWork)


class KernelCost(NamedTuple):
    """See TtKernelCost."""

    location: str
    kind: str
    seconds: float
    matrix_seconds: float
    data_seconds: float
    weight_seconds: float
    gathered_bytes: float
    is_tuned: bool


class BufferUse(NamedTuple):
    """See TtBufferUse."""

    location: str
    bytes: int
    elements: int
    first: int
    end: int
    has_data: bool
    is_argument: bool
    is_output: bool


class Costs(NamedTuple):
    figures: dict[str, Any]
    seconds_by_kind: dict[str, float]
    kernels: list[KernelCost]
    buffers: list[BufferUse]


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
    function.restype, *function.argtypes = header.FUNCTIONS[name]
    return function


def call(name: str, *args: object) -> Any:
    """Calls a function that cannot fail."""
    return _function(name)(*args)


def check(name: str, *args: object) -> None:
    """Calls a function that returns a TtStatus, and raises its failure."""
    status = _function(name)(*args)
    # Python has run the handler of Ctrl-C by now, so that one did not raise.
    while status and call("tt_status_code", status) == TtCode.INTERRUPTED:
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
    options = header.TtCacheOptions(os.fsencode(folder), most_bytes, is_shared, bucket_socket)
    check("tt_cache_open", byref(options), byref(cache))
    return cache.value or 0


def cache_usage(cache: int) -> CacheUsage:
    usage = header.TtCacheUsage()
    check("tt_cache_usage", cache, byref(usage))
    return CacheUsage(usage.entries, usage.bytes, usage.is_writable)


def open_device(plugin: Path, is_libtpu: bool, cache: int | None, gpu: int) -> None:
    """Takes over the cache."""
    try:
        check("tt_open", byref(header.TtOptions(os.fsencode(plugin), is_libtpu, cache, gpu)))
    except Exception:
        call("tt_cache_release", cache)
        raise


def is_forked() -> bool:
    return bool(call("tt_is_forked"))


def _whole_storage(storage: torch.UntypedStorage) -> int:
    found: int = call("tt_storage_find", storage.data_ptr(), storage.nbytes())
    if not found:
        raise RuntimeError("No TPU storage has this address: it was resized, or is from elsewhere")
    return found


def send_storage(storage: torch.UntypedStorage) -> int:
    """Gives the descriptor that goes with a copy to another process. The caller closes it."""
    descriptor = ctypes.c_int()
    check("tt_storage_send", _whole_storage(storage), byref(descriptor))
    return descriptor.value


def receive_storage(storage: torch.UntypedStorage, descriptor: int) -> None:
    """Takes over the descriptor."""
    call("tt_storage_receive", _whole_storage(storage), descriptor)


def device_info() -> DeviceInfo:
    info = header.TtDeviceInfo()
    check("tt_device_info", byref(info))
    return DeviceInfo(
        _decode(info.platform),
        _decode(info.kind),
        _decode(info.version),
        (info.api_major, info.api_minor),
        info.memory_bytes,
    )


def device_place() -> tuple[int, list[int], int, int | None]:
    """The device's id, its coordinates, the count of all devices, and its slice's index if told."""
    place = header.TtPlace()
    check("tt_device_place", byref(place))
    index = place.slice_index if place.slice_index >= 0 else None
    return place.id, place.coordinates[: place.coordinate_count], place.device_count, index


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


def mode() -> str:
    return header.TtMode(call("tt_mode")).name.lower()


def set_mode(name: str) -> None:
    check("tt_set_mode", header.TtMode[name.upper()])


def set_bounding(name: str) -> None:
    call("tt_set_bounding", header.TtBounding[name.upper()])


def lost_addresses() -> set[int]:
    """Of the storages whose values were lost to an error."""
    if not (count := call("tt_lost_storages", None, 0)):
        return set()
    addresses = (c_void_p * count)()
    call("tt_lost_storages", addresses, count)
    return set(filter(None, addresses))


def optimizations() -> tuple[str, ...]:
    return tuple(each.name.lower() for each in header.TtOptimization)


_disabled: set[str] = set()


# With these off, new work gets at once the program that it would earn by recurring.
FIRST_TIERS = ("blocks", "quick_compiles")


def disabled() -> frozenset[str]:
    return frozenset(_disabled)


def disable(names: Iterable[str]) -> None:
    """Switches these optimisations off, and all others on."""
    global _disabled
    _disabled = set(names)
    call("tt_disable", sum(1 << header.TtOptimization[name.upper()] for name in _disabled))


def set_kernel_writer(interpreted_chip: str | None = None, preamble: str = "") -> None:
    """With a chip, the open device runs that chip's tuned kernels in Pallas's interpreter.

    The preamble is code for the writer's process to run first.
    """
    path = [folder for folder in sys.path if isinstance(folder, str)]
    script = f"import sys; sys.path[:] = {path!a}\n{preamble}\n"
    script += "from torchtpu_kernels import server; server.serve()"
    chip = interpreted_chip and interpreted_chip.encode()
    check("tt_set_kernel_writer", os.fsencode(sys.executable or "python3"), script.encode(), chip)


def _as_dict(struct: ctypes.Structure) -> dict[str, Any]:
    return {field[0]: getattr(struct, field[0]) for field in struct._fields_}


def stats() -> dict[str, Any]:
    raw = header.TtStats()
    call("tt_stats", byref(raw))
    cuts = {cut.name.lower(): raw.cuts[cut] for cut in header.TtCut if raw.cuts[cut]}
    return _as_dict(raw) | {"cuts": cuts}


def set_logger(topics: int, log: Callable[[str], None]) -> None:
    logger = header.TtLogger(lambda _topic, message: log(_decode(message)))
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


class FittedProgram:
    """What a device of the target would run in a program's place, beside `other_bytes`."""

    def __init__(self, program: int, target: str, other_bytes: int = 0) -> None:
        handle, self.savings = c_void_p(), header.TtSavings()
        results = byref(handle), byref(self.savings)
        check("tt_program_fit", program, target.encode(), other_bytes, *results)
        self.handle = handle.value or 0
        weakref.finalize(self, call, "tt_program_release", self.handle).atexit = False


def program_text(program: int, target: str | None) -> str:
    text = c_void_p()
    check("tt_program_text", program, None if target is None else target.encode(), byref(text))
    return _take_text(text) if target is None else _splices.retarget(_take_text(text), target)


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
    texts = header.TtExport()
    check("tt_export_end", trace, byref(texts))
    cpu, tpu, checks = map(_take_text, (texts.cpu_text, texts.tpu_text, texts.checks))
    return ExportTexts(_splices.retarget(cpu, "cpu"), _splices.retarget(tpu, "tpu"), checks)


def precompile_for(text: str, is_quick: bool, target: str, libtpu: Path, cache: int) -> None:
    check("tt_precompile_for", text.encode(), is_quick, target.encode(), os.fsencode(libtpu), cache)


def compile_for(text: str, target: str, libtpu: Path) -> dict[str, Any]:
    """The TPU compiler's figures by name, with None for those that it did not give."""
    estimate = header.TtEstimate()
    check("tt_compile_for", text.encode(), target.encode(), os.fsencode(libtpu), byref(estimate))
    return _figures(estimate)


def program_costs(program: int, target: str, in_bfloat16: bool = False) -> Costs:
    """The cost model's figures."""
    raw = header.TtCosts()
    check("tt_program_costs", program, target.encode(), in_bfloat16, byref(raw))
    try:
        kernels = (_as_dict(each).values() for each in raw.kernels[: raw.kernel_count])
        buffers = (_as_dict(each).values() for each in raw.buffers[: raw.buffer_count])
        return Costs(
            _figures(raw.figures),
            dict(zip(WORK_KINDS, raw.seconds_by_kind, strict=True)),
            [KernelCost(_decode(place), WORK_KINDS[kind], *rest) for place, kind, *rest in kernels],
            [BufferUse(_decode(place), *rest) for place, *rest in buffers],
        )
    finally:
        call("tt_costs_release", byref(raw))


def gathering_seconds(target: str, group_size: int, stride: int, size: float) -> float:
    seconds = ctypes.c_double()
    check("tt_gathering_seconds", target.encode(), group_size, stride, size, byref(seconds))
    return seconds.value


def _figures(estimate: header.TtEstimate) -> dict[str, Any]:
    figures = _as_dict(estimate)
    figures["estimated_cycles"], figures["estimated_seconds"] = map(
        figures.pop, ("cycles", "seconds")
    )
    return {name: None if value < 0 else value for name, value in figures.items()}


def _target(raw: header.TtTarget) -> Target:
    return Target(
        _decode(raw.name),
        _decode(raw.chip),
        raw.device_count,
        raw.memory_bytes,
        raw.chip_count,
        raw.host_bytes_per_second,
    )


def describe_target(name: str) -> Target:
    raw = header.TtTarget()
    check("tt_describe_target", name.encode(), byref(raw))
    return _target(raw)


def targets() -> list[Target]:
    """By chip, and then by size."""
    found: list[Target] = []
    while call("tt_list_target", len(found), byref(raw := header.TtTarget())):
        found.append(_target(raw))
    return found
