"""Google's names for torch_tpu.export."""

from torch.export import ExportedProgram

from torch_tpu.export import ExportedModel, export


class ExportedMlir:
    def __init__(self, model: ExportedModel) -> None:
        self._model = model

    def serialize_text(self, enable_debug_info: bool = False) -> str:
        """The module's StableHLO, which never has debug information."""
        return self._model.stablehlo()


def exported_to_mlir(exported: ExportedProgram) -> ExportedMlir:
    return ExportedMlir(export(exported))
