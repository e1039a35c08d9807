"""The core's interface for ctypes. `make format` writes this file from include/, so edit that."""

import ctypes as c
import enum
from typing import Any


class TtCode(enum.IntEnum):
    OK = 0
    RUNTIME_ERROR = 1
    VALUE_ERROR = 2
    TYPE_ERROR = 3
    INDEX_ERROR = 4
    NOT_IMPLEMENTED = 5
    LINALG_ERROR = 6
    OUT_OF_MEMORY = 7
    DECLINED = 8
    INTERNAL = 9
    INTERRUPTED = 10


TtStatus = c.c_void_p
TT_MAX_RANK = 32


class TtDType(enum.IntEnum):
    NO_DTYPE = 0
    BOOL = 1
    U8 = 2
    U16 = 3
    U32 = 4
    U64 = 5
    I8 = 6
    I16 = 7
    I32 = 8
    I64 = 9
    F16 = 10
    BF16 = 11
    F32 = 12
    F64 = 13
    C64 = 14
    C128 = 15
    F8E5M2 = 16
    F8E4M3FN = 17
    F8E5M2FNUZ = 18
    F8E4M3FNUZ = 19
    F8E8M0FNU = 20


class TtCacheOptions(c.Structure):
    _fields_ = (
        ("folder", c.c_char_p),
        ("most_bytes", c.c_int64),
        ("is_shared", c.c_bool),
        ("bucket_socket", c.c_int),
    )


class TtCacheUsage(c.Structure):
    _fields_ = (
        ("entries", c.c_int64),
        ("bytes", c.c_int64),
        ("is_writable", c.c_bool),
    )


class TtOptions(c.Structure):
    _fields_ = (
        ("plugin_path", c.c_char_p),
        ("is_libtpu", c.c_bool),
        ("cache", c.c_void_p),
        ("gpu", c.c_int),
    )


class TtDeviceInfo(c.Structure):
    _fields_ = (
        ("platform", c.c_char_p),
        ("kind", c.c_char_p),
        ("version", c.c_char_p),
        ("api_major", c.c_int),
        ("api_minor", c.c_int),
        ("memory_bytes", c.c_int64),
    )


class TtChips(c.Structure):
    _fields_ = (
        ("count", c.c_int),
        ("name", c.c_char_p),
        ("devices_per_chip", c.c_int),
    )


class TtMode(enum.IntEnum):
    DEBUG = 0
    STRICT = 1
    FUSED = 2


class TtBounding(enum.IntEnum):
    AUTO = 0
    EAGER = 1
    OFF = 2
    STOCK = 3


class TtOptimization(enum.IntEnum):
    DONATION = 0
    REWRITES = 1
    BACKWARD_CUTS = 2
    LOOP_CUTS = 3
    AHEAD_CUTS = 4
    SETUP_SPLITS = 5
    OBSTACLE_SPLITS = 6
    BLOCKS = 7
    QUICK_COMPILES = 8
    PARALLEL_COMPILES = 9
    MEMORY_POOL = 10
    PROMOTIONS = 11
    KERNELS = 12
    LATE_STEP_CUTS = 13
    CHUNKED_LOSSES = 14
    RECOMPUTE = 15
    STATIC_EXPERTS = 16


class TtCut(enum.IntEnum):
    OP = 0
    READ = 1
    SYNC = 2
    STEP = 3
    BACKWARD = 4
    LOOP = 5
    CAP = 6
    MODE = 7
    CAPTURE = 8
    COLLECTIVE = 9
    AHEAD = 10
    OFFLOAD = 11


class TtGraph(c.Structure):
    _fields_ = (
        ("node_count", c.c_int),
        ("updates_state", c.c_bool),
        ("gives_results", c.c_bool),
    )


class TtStats(c.Structure):
    _fields_ = (
        ("ops", c.c_int64),
        ("launches", c.c_int64),
        ("compiles", c.c_int64),
        ("memory_hits", c.c_int64),
        ("disk_hits", c.c_int64),
        ("provisional_launches", c.c_int64),
        ("tuned_kernels", c.c_int64),
        ("refused_kernels", c.c_int64),
        ("recomputing_launches", c.c_int64),
        ("compile_seconds", c.c_double),
        ("cuts", c.c_int64 * 12),
    )


class TtGauge(c.Structure):
    _fields_ = (
        ("current", c.c_int64),
        ("peak", c.c_int64),
        ("added", c.c_int64),
        ("removed", c.c_int64),
    )


class TtMemory(c.Structure):
    _fields_ = (
        ("storages", TtGauge),
        ("storage_bytes", TtGauge),
        ("buffer_bytes", TtGauge),
        ("pooled_bytes", c.c_int64),
        ("out_of_memory_errors", c.c_int64),
    )


TT_LOG_COMPILES = 1
TT_LOG_CUTS = 2
TT_LOG_OP_CHANGES = 4
TT_LOG_PROGRAM_CHANGES = 8
TT_LOG_SUSPECTS = 16
TT_LOG_WORK = 32
TT_LOG_PROGRAMS = 64
TtLogger = c.CFUNCTYPE(None, c.c_int, c.c_char_p)


class TtLoan(c.Structure):
    _fields_ = (
        ("release", c.CFUNCTYPE(None, c.c_void_p)),
        ("context", c.c_void_p),
    )


TtIsWanted = c.CFUNCTYPE(c.c_bool, c.c_void_p)


class TtTensor(c.Structure):
    _fields_ = (
        ("storage", c.c_void_p),
        ("sizes", c.POINTER(c.c_int64)),
        ("strides", c.POINTER(c.c_int64)),
        ("offset", c.c_int64),
        ("rank", c.c_int),
        ("dtype", c.c_int),
        ("is_conjugate", c.c_bool),
        ("is_negative", c.c_bool),
    )


class TtScalar(c.Structure):
    _fields_ = (
        ("dtype", c.c_int),
        ("is_number", c.c_bool),
        ("integer", c.c_int64),
        ("real", c.c_double),
        ("imag", c.c_double),
    )


class TtArgKind(enum.IntEnum):
    NONE = 0
    TENSOR = 1
    SCALAR = 2
    INT = 3
    INTS = 4
    STRING = 5
    LIST = 6


class TtMemoryFormat(enum.IntEnum):
    CONTIGUOUS = 0
    PRESERVE_FORMAT = 1
    CHANNELS_LAST = 2
    CHANNELS_LAST_3D = 3


class TtParameter(c.Structure):
    _fields_ = (
        ("name", c.c_char_p),
        ("is_written", c.c_bool),
        ("is_out", c.c_bool),
    )


class TtSchema(c.Structure):
    _fields_ = (
        ("name", c.c_char_p),
        ("overload", c.c_char_p),
        ("parameters", c.POINTER(TtParameter)),
        ("parameter_count", c.c_int),
        ("return_count", c.c_int),
        ("returns_list", c.c_bool),
    )


class TtPrecision(enum.IntEnum):
    HIGHEST = 0
    HIGH = 1
    MEDIUM = 2


class TtRandom(c.Structure):
    _fields_ = (
        ("seed", c.c_uint64),
        ("offset", c.c_uint64),
    )


class TtCall(c.Structure):
    _fields_ = (
        ("op", c.c_void_p),
        ("args", c.c_void_p),
        ("default_dtype", c.c_int),
        ("matmul_precision", c.CFUNCTYPE(c.c_int)),
        ("random", c.POINTER(TtRandom)),
        ("in_backward", c.c_bool),
        ("is_recomputing", c.c_bool),
        ("is_inference", c.c_bool),
    )


class TtResultKind(enum.IntEnum):
    NONE = 0
    INT = 1
    NEW = 2
    VIEW = 3
    ARG_VIEW = 4
    ARG = 5
    RESIZE = 6


class TtResult(c.Structure):
    _fields_ = (
        ("kind", c.c_int),
        ("index", c.c_int),
        ("integer", c.c_int64),
        ("tensor", TtTensor),
    )


class TtResults(c.Structure):
    _fields_ = (
        ("items", c.POINTER(TtResult)),
        ("count", c.c_int),
        ("must_resize", c.c_bool),
    )


class TtEstimate(c.Structure):
    _fields_ = (
        ("peak_bytes", c.c_int64),
        ("argument_bytes", c.c_int64),
        ("output_bytes", c.c_int64),
        ("temporary_bytes", c.c_int64),
        ("memory_bytes", c.c_int64),
        ("flops", c.c_double),
        ("bytes_accessed", c.c_double),
        ("cycles", c.c_double),
        ("seconds", c.c_double),
        ("collectives", c.c_int64),
        ("overlapped_collectives", c.c_int64),
        ("least_seconds", c.c_double),
        ("matrix_seconds", c.c_double),
        ("memory_bound_seconds", c.c_double),
    )


class TtExport(c.Structure):
    _fields_ = (
        ("cpu_text", c.c_void_p),
        ("tpu_text", c.c_void_p),
        ("checks", c.c_void_p),
    )


class TtModelTensor(c.Structure):
    _fields_ = (
        ("name", c.c_char_p),
        ("sizes", c.POINTER(c.c_int64)),
        ("rank", c.c_int),
        ("dtype", c.c_int),
        ("bytes", c.c_int64),
    )


class TtModelInfo(c.Structure):
    _fields_ = (
        ("inputs", c.POINTER(TtModelTensor)),
        ("outputs", c.POINTER(TtModelTensor)),
        ("input_count", c.c_int),
        ("output_count", c.c_int),
    )


class TtTarget(c.Structure):
    _fields_ = (
        ("name", c.c_char * 16),
        ("chip", c.c_char_p),
        ("device_count", c.c_int),
        ("memory_bytes", c.c_int64),
        ("chip_count", c.c_int),
        ("host_bytes_per_second", c.c_double),
    )


class TtWork(enum.IntEnum):
    PRODUCTS = 0
    ATTENTION = 1
    MEMORY = 2
    LINKS = 3


class TtKernelCost(c.Structure):
    _fields_ = (
        ("location", c.c_char_p),
        ("kind", c.c_int),
        ("seconds", c.c_double),
        ("matrix_seconds", c.c_double),
        ("data_seconds", c.c_double),
        ("weight_seconds", c.c_double),
        ("gathered_bytes", c.c_double),
        ("is_tuned", c.c_bool),
    )


class TtBufferUse(c.Structure):
    _fields_ = (
        ("location", c.c_char_p),
        ("bytes", c.c_int64),
        ("elements", c.c_int64),
        ("first", c.c_int),
        ("end", c.c_int),
        ("has_data", c.c_bool),
        ("is_argument", c.c_bool),
        ("is_output", c.c_bool),
    )


class TtCosts(c.Structure):
    _fields_ = (
        ("figures", TtEstimate),
        ("seconds_by_kind", c.c_double * 4),
        ("kernels", c.POINTER(TtKernelCost)),
        ("buffers", c.POINTER(TtBufferUse)),
        ("kernel_count", c.c_int),
        ("buffer_count", c.c_int),
    )


class TtSavings(c.Structure):
    _fields_ = (
        ("segments", c.c_int),
        ("recomputed", c.c_int),
        ("offloaded", c.c_int),
    )


class TtCarrier(enum.IntEnum):
    HOST = 0
    DEVICE = 1
    REPLICAS = 2
    NONE = 3


TtExchange = c.CFUNCTYPE(
    c.c_char_p,
    c.c_void_p,
    c.POINTER(c.c_int64),
    c.c_int,
    c.c_void_p,
    c.c_size_t,
    c.c_void_p,
    c.c_char_p,
)


class TtWorld(c.Structure):
    _fields_ = (
        ("rank", c.c_int),
        ("size", c.c_int),
        ("carrier", c.c_int),
        ("device_ids", c.POINTER(c.c_int64)),
        ("exchange", TtExchange),
        ("context", c.c_void_p),
    )


class TtPlace(c.Structure):
    _fields_ = (
        ("id", c.c_int64),
        ("coordinates", c.c_int64 * 4),
        ("coordinate_count", c.c_int),
        ("device_count", c.c_int),
        ("slice_index", c.c_int),
    )


class TtCollectiveKind(enum.IntEnum):
    ALL_REDUCE = 0
    ALL_GATHER = 1
    REDUCE_SCATTER = 2
    ALL_TO_ALL = 3
    BROADCAST = 4
    MESSAGE = 5


class TtReduction(enum.IntEnum):
    SUM = 0
    PRODUCT = 1
    MIN = 2
    MAX = 3
    AND = 4
    OR = 5
    XOR = 6


class TtCallText(c.Structure):
    _fields_ = (("text", c.c_char * 232),)


class TtTransfer(c.Structure):
    _fields_ = (
        ("input", c.c_void_p),
        ("start", c.CFUNCTYPE(None, c.c_void_p)),
        ("wait", c.CFUNCTYPE(c.c_char_p, c.c_void_p, c.POINTER(c.c_void_p))),
        ("release", c.CFUNCTYPE(None, c.c_void_p)),
    )


class TtCollective(c.Structure):
    _fields_ = (
        ("kind", c.c_int),
        ("reduction", c.c_int),
        ("ranks", c.POINTER(c.c_int64)),
        ("rank_count", c.c_int),
        ("root", c.c_int),
        ("call", TtCallText),
        ("dtype", c.c_int),
        ("axis_count", c.c_int),
        ("sizes", c.POINTER(c.c_int64)),
        ("input", c.POINTER(TtTensor)),
        ("transfer", c.POINTER(TtTransfer)),
        ("in_backward", c.c_bool),
        ("timeout_milliseconds", c.c_int64),
    )


# The result's type, and then those of the arguments.
FUNCTIONS: dict[str, list[Any]] = {
    "tt_status_code": [c.c_int, TtStatus],
    "tt_status_message": [c.c_char_p, TtStatus],
    "tt_status_free": [None, TtStatus],
    "tt_text_free": [None, c.c_void_p],
    "tt_cache_open": [TtStatus, c.POINTER(TtCacheOptions), c.POINTER(c.c_void_p)],
    "tt_cache_usage": [TtStatus, c.c_void_p, c.POINTER(TtCacheUsage)],
    "tt_cache_clear": [TtStatus, c.c_void_p],
    "tt_cache_release": [None, c.c_void_p],
    "tt_open": [TtStatus, c.POINTER(TtOptions)],
    "tt_is_open": [c.c_bool],
    "tt_is_forked": [c.c_bool],
    "tt_device_info": [TtStatus, c.POINTER(TtDeviceInfo)],
    "tt_find_chips": [TtChips, c.c_char_p, c.c_char_p],
    "tt_declare_chips": [None, c.c_char_p, c.c_int],
    "tt_set_mode": [TtStatus, c.c_int],
    "tt_set_check_nans": [TtStatus, c.c_bool],
    "tt_mode": [c.c_int],
    "tt_check_nans": [c.c_bool],
    "tt_set_bounding": [None, c.c_int],
    "tt_mark_dynamic": [None, c.c_int64, c.c_int64],
    "tt_disable": [None, c.c_uint],
    "tt_set_kernel_writer": [TtStatus, c.c_char_p, c.c_char_p, c.c_char_p],
    "tt_end_step": [TtStatus],
    "tt_synchronize": [TtStatus],
    "tt_poll": [TtStatus, c.POINTER(c.c_bool)],
    "tt_put_off_step": [c.c_bool],
    "tt_resume_step": [TtStatus],
    "tt_end_backward": [TtStatus],
    "tt_pass_graph_edge": [TtStatus, c.POINTER(TtGraph)],
    "tt_step_was_undone": [c.c_bool],
    "tt_finish_compiles": [TtStatus],
    "tt_report_failures": [TtStatus, c.c_bool],
    "tt_lost_storages": [c.c_int, c.POINTER(c.c_void_p), c.c_int],
    "tt_fail_at_exit": [None],
    "tt_clear_programs": [None],
    "tt_stats": [None, c.POINTER(TtStats)],
    "tt_reset_stats": [None],
    "tt_memory": [None, c.POINTER(TtMemory)],
    "tt_reset_memory_peaks": [None],
    "tt_device_bytes_in_use": [c.c_int64],
    "tt_empty_cache": [None],
    "tt_reset_memory_totals": [None],
    "tt_set_logger": [None, c.c_int, TtLogger],
    "tt_deliver_log": [None],
    "tt_storage_create": [c.c_void_p, c.c_int64],
    "tt_storage_release": [None, c.c_void_p],
    "tt_storage_address": [c.c_void_p, c.c_void_p],
    "tt_storage_bytes": [c.c_int64, c.c_void_p],
    "tt_storage_find": [c.c_void_p, c.c_void_p, c.c_int64],
    "tt_storage_resize": [TtStatus, c.c_void_p, c.c_int64],
    "tt_storage_send": [TtStatus, c.c_void_p, c.POINTER(c.c_int)],
    "tt_storage_receive": [None, c.c_void_p, c.c_int],
    "tt_storage_is_held_elsewhere": [c.c_bool, c.c_void_p],
    "tt_storage_share": [None, c.c_void_p, c.c_void_p],
    "tt_storage_write": [TtStatus, c.c_void_p, c.c_int, c.c_int, c.POINTER(c.c_int64), c.c_void_p],
    "tt_storage_write_later": [
        TtStatus,
        c.c_void_p,
        c.c_int,
        c.c_int,
        c.POINTER(c.c_int64),
        c.c_void_p,
        TtLoan,
    ],
    "tt_storage_read": [TtStatus, c.c_void_p, c.c_void_p],
    "tt_storage_read_later": [TtStatus, c.c_void_p, c.c_void_p, TtLoan, TtIsWanted],
    "tt_await_reads": [TtStatus, c.c_void_p, c.c_int64],
    "tt_storage_retype": [TtStatus, c.c_void_p, c.c_int, c.c_int, c.POINTER(c.c_int64)],
    "tt_has_rule": [c.c_bool, c.c_char_p],
    "tt_op_create": [TtStatus, c.POINTER(TtSchema), c.POINTER(c.c_void_p)],
    "tt_op_release": [None, c.c_void_p],
    "tt_call": [TtStatus, c.POINTER(TtCall), c.POINTER(TtResults)],
    "tt_trace_begin": [
        TtStatus,
        c.POINTER(TtCall),
        c.c_int,
        c.POINTER(c.c_void_p),
        c.POINTER(c.c_void_p),
    ],
    "tt_is_tracing": [c.c_bool],
    "tt_trace_end": [TtStatus, c.c_void_p, c.c_void_p, c.c_int],
    "tt_trace_abandon": [c.c_bool, c.c_void_p],
    "tt_capture_begin": [TtStatus, c.POINTER(c.c_void_p)],
    "tt_capture_end": [TtStatus, c.c_void_p],
    "tt_capture_count": [c.c_int, c.c_void_p],
    "tt_capture_program": [c.c_void_p, c.c_void_p, c.c_int],
    "tt_capture_release": [None, c.c_void_p],
    "tt_program_release": [None, c.c_void_p],
    "tt_program_is_quick": [c.c_bool, c.c_void_p],
    "tt_check_target": [TtStatus, c.c_char_p],
    "tt_program_text": [TtStatus, c.c_void_p, c.c_char_p, c.POINTER(c.c_void_p)],
    "tt_compile_for": [TtStatus, c.c_char_p, c.c_char_p, c.c_char_p, c.POINTER(TtEstimate)],
    "tt_precompile_for": [TtStatus, c.c_char_p, c.c_bool, c.c_char_p, c.c_char_p, c.c_void_p],
    "tt_export_begin": [TtStatus, c.POINTER(c.c_void_p)],
    "tt_export_end": [TtStatus, c.c_void_p, c.POINTER(TtExport)],
    "tt_model_load": [TtStatus, c.c_char_p, c.POINTER(c.c_void_p)],
    "tt_model_release": [None, c.c_void_p],
    "tt_model_info": [c.POINTER(TtModelInfo), c.c_void_p],
    "tt_model_run": [TtStatus, c.c_void_p, c.POINTER(c.c_void_p), c.POINTER(c.c_void_p)],
    "tt_drop_data": [TtStatus],
    "tt_capture_other_bytes": [c.c_int64, c.c_void_p, c.c_int],
    "tt_describe_target": [TtStatus, c.c_char_p, c.POINTER(TtTarget)],
    "tt_assume_target": [TtStatus, c.c_char_p],
    "tt_list_target": [c.c_bool, c.c_int, c.POINTER(TtTarget)],
    "tt_program_costs": [TtStatus, c.c_void_p, c.c_char_p, c.c_bool, c.POINTER(TtCosts)],
    "tt_costs_release": [None, c.POINTER(TtCosts)],
    "tt_program_fit": [
        TtStatus,
        c.c_void_p,
        c.c_char_p,
        c.c_int64,
        c.POINTER(c.c_void_p),
        c.POINTER(TtSavings),
    ],
    "tt_gathering_seconds": [
        TtStatus,
        c.c_char_p,
        c.c_int,
        c.c_int,
        c.c_double,
        c.POINTER(c.c_double),
    ],
    "tt_device_place": [TtStatus, c.POINTER(TtPlace)],
    "tt_world_join": [TtStatus, c.POINTER(TtWorld)],
    "tt_world_add_groups": [TtStatus, c.POINTER(c.c_int64), c.c_int],
    "tt_world_leave": [TtStatus],
    "tt_compare_calls": [TtStatus, c.POINTER(c.c_int64), c.POINTER(TtCallText), c.c_int],
    "tt_collective": [TtStatus, c.POINTER(TtCollective), c.POINTER(c.c_void_p)],
    "tt_promise_agreement": [None, c.c_int],
    "tt_collectives_mark": [c.c_int64],
    "tt_collectives_flush": [TtStatus],
}
