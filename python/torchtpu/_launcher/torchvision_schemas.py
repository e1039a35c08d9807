"""Lets PyPI's torchvision import beside the CPU's PyTorch, where its library of ops cannot load.

This file is copied into an environment, which imports it as each process starts.
"""

import sys


class _Finder:
    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name != "torchvision._meta_registrations":  # it fails if these two ops are unknown
            return
        import torch

        for op in ("nms", "qnms"):
            if not hasattr(torch.ops.torchvision, op):
                schema = "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"
                torch.library.define(f"torchvision::{op}", schema)


sys.meta_path.insert(0, _Finder())
