"""Clients import both this package and the module inside it."""

from torch_tpu._internal.sync.sync import synchronize

__all__ = ["synchronize"]
