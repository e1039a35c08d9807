"""Turns a torch.export program into StableHLO with its weights. See docs/export.md."""

from torch_tpu.export._loading import LoadedModel, load
from torch_tpu.export._model import ExportedModel, TensorType
from torch_tpu.export._tracing import export

__all__ = ["ExportedModel", "LoadedModel", "TensorType", "export", "load"]
