"""Google's earliest spelling of the device."""

import torch


def tpu_device() -> torch.device:
    return torch.device("tpu")
