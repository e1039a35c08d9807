"""The settings under which the strict plugin poses as a chip. See core/strict_plugin.h.

python -m tests.posing CHIP COMMAND... runs a command under them.
"""

import ctypes
import os
import sys

from tests.quick_compiles import QUICK_FLAGS
from torch_tpu import _core
from torch_tpu._startup import _platform

STRICT_PLUGIN = _core.LIBRARY_PATH.with_name("libstrict_plugin.so")
_CHIPS_PER_HOST = {"v4": 4, "v5e": 8, "v5p": 4, "v6e": 8, "tpu7x": 4}


def strict_cpu():
    return {
        "TORCH_TPU_PLATFORM": "cpu",
        "TORCH_TPU_PLUGIN": str(STRICT_PLUGIN),
        "STRICT_PLUGIN_INNER": str(_platform.cpu_plugin()),
        "STRICT_PLUGIN_CHIP": None,
    }


def posing_as(chip):
    is_tpu = chip in _CHIPS_PER_HOST
    return {
        "TORCH_TPU_PLATFORM": "tpu" if is_tpu else "cuda",
        "TORCH_TPU_CHIPS": f"{_CHIPS_PER_HOST[chip]}x{chip}" if is_tpu else "",
        "TORCH_TPU_PLUGIN": str(STRICT_PLUGIN),
        "STRICT_PLUGIN_INNER": str(_platform.cpu_plugin()),
        "STRICT_PLUGIN_CHIP": chip,
        # A real libtpu that a test loads, to compile with, must not go looking for these chips.
        "TPU_SKIP_MDS_QUERY": "1",
    }


def is_posing():
    return bool(os.environ.get("STRICT_PLUGIN_CHIP"))


def controls():
    return ctypes.CDLL(str(STRICT_PLUGIN))


def leave_room_for(size):
    """Sets the limit that many bytes above what is in use."""
    plugin = controls()
    plugin.strict_plugin_bytes_in_use.restype = ctypes.c_int64
    limit = plugin.strict_plugin_bytes_in_use() + int(size)
    plugin.strict_plugin_set_memory_limit(ctypes.c_int64(limit))


if __name__ == "__main__":
    # The machine code is a CPU's whatever the pose, and `make test` tries that at full effort.
    quick = {"XLA_FLAGS": " ".join(QUICK_FLAGS)}
    os.execvpe(sys.argv[2], sys.argv[2:], quick | os.environ | posing_as(sys.argv[1]))
