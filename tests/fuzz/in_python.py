"""The fuzzers for parsers in Python. Takes one's name, and then libFuzzer's arguments."""

import contextlib
import math
import os
import sys
import types

import atheris

from torch_tpu._ops import _splices
from torch_tpu._startup import _launch, _platform, _settings

LAUNCH_VARIABLES = (
    *("TORCH_TPU_TOPOLOGY", "TPU_TOPOLOGY", "TORCH_TPU_SLICEBUILDER_ADDRESSES"),
    *("TPU_WORKER_HOSTNAMES", "TPU_VISIBLE_CHIPS", "TORCH_TPU_BASE_PORT"),
    *("LOCAL_RANK", "LOCAL_WORLD_SIZE"),
)
VARIABLES = (*LAUNCH_VARIABLES, "TORCH_TPU_CACHE_SIZE", "TORCH_TPU_CACHE_DIR", "TORCH_TPU_LOG")


class Renamed:
    name = "any"

    def definitions_for(self, target):
        return target + "\n"


class EverySource:
    def get(self, symbol):
        return Renamed()


@atheris.instrument_func
def splices(data):
    """Retargeting changes every kernel and nothing else, so a second time changes nothing."""
    once = _splices.retarget(data.decode("latin-1"), "new")
    assert _splices.retarget(once, "new") == once
    _splices.blame(once, lambda alone: alone == "new\n" or sys.exit(f"not retargeted: {alone!r}"))


@contextlib.contextmanager
def variable_set(name, text):
    os.environb[name.encode()] = text
    try:
        yield
    except ValueError as error:
        # It must be one of our own, which name the variable or the rank that it leaves out.
        assert any(word in str(error) for word in (*VARIABLES, "Local rank")), error
    finally:
        del os.environ[name]


@atheris.instrument_func
def settings(data):
    """Topologies, addresses, sizes and topics, as one variable at a time."""
    for name in VARIABLES:
        with variable_set(name, data.replace(b"\0", b"")):
            if name not in LAUNCH_VARIABLES:
                assert _settings.cache_bytes() > 0 and _settings.log_topics() is not None
                _settings.cache_place()
                continue
            found = _launch.worker_variables(1, 4)
            assert math.prod(map(int, found["TPU_PROCESS_BOUNDS"].split(","))) == 4
            assert len(found["TPU_PROCESS_ADDRESSES"].split(",")) == 4
            assert 0 < int(found["TPU_PROCESS_PORT"]) < 1 << 16


if __name__ == "__main__":
    for module in (_launch, _settings, _splices):
        for function in vars(module).values():
            if isinstance(function, types.FunctionType) and function.__module__ == module.__name__:
                atheris.instrument_func(function)
    _splices.sources = EverySource()
    _platform.find_chips = lambda: types.SimpleNamespace(name="v6e", number=4, devices_per_chip=1)
    atheris.Setup(sys.argv[1:], {"splices": splices, "settings": settings}[sys.argv[1]])
    atheris.Fuzz()
