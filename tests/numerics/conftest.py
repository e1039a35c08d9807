import contextlib

import pytest
import torch

from torch_tpu import _core


@pytest.fixture(scope="module", params=["quick", "full"], autouse=True)
def effort(request):
    """The two efforts make different machine code."""
    _core.call("tt_clear_programs")
    with torch.tpu.full_compiles() if request.param == "full" else contextlib.nullcontext():
        yield
