"""Each of these fails once PyTorch no longer needs one of the patches in torch_tpu._patches."""

import inspect

import torch
from torch._inductor.codegen import common
from torch.optim.adam import adam
from torch.optim.optimizer import _default_to_fused_or_foreach


def test_inductor_still_takes_the_device_for_pallas():
    common.init_backend_registration()
    assert common.get_scheduling_for_device("tpu").__name__ == "PallasScheduling"


def test_adam_still_defaults_to_its_foreach_form():
    parameters = [torch.zeros(2, device="tpu", requires_grad=True)]
    assert _default_to_fused_or_foreach(parameters, differentiable=False) == (False, True)
    assert "use_fused=False" in inspect.getsource(adam)


def test_chunked_losses_still_sum_in_half_precision_on_other_devices():
    options = torch.nn.LinearCrossEntropyOptions()
    unpatched = inspect.unwrap(type(options)._adjust)
    chosen = unpatched(options, 8, 8, 8, torch.bfloat16, torch.device("tpu"))
    assert chosen.acc_dtype == torch.bfloat16
