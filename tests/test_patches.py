"""Each of these fails once PyTorch no longer needs one of the patches in torch_tpu._patches."""

from torch._inductor.codegen import common


def test_inductor_still_takes_the_device_for_pallas():
    common.init_backend_registration()
    assert common.get_scheduling_for_device("tpu").__name__ == "PallasScheduling"
