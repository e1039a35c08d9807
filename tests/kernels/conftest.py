import pytest

from torch_tpu import _core
from torch_tpu._startup import _runtime


@pytest.fixture
def interpret():
    """Has the device run a chip's tuned kernels in Pallas's interpreter, or with None stop."""

    def apply(chip, preamble=""):
        _runtime.open_device()
        _core.set_kernel_writer(chip, preamble)
        _core.call("tt_clear_programs")
        _core.call("tt_reset_stats")

    yield apply
    apply(None)
