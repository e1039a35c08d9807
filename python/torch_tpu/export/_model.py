"""An exported model, and the writer of its file. The parser is core/export/model_file.c."""

import ctypes
import dataclasses
import os
import secrets
import struct
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import torch

from torch_tpu import _core
from torch_tpu.tpu import programs

# MLIR's names, in the order of TtDType.
DTYPE_NAMES = {
    torch.bool: "i1",
    torch.uint8: "ui8",
    torch.uint16: "ui16",
    torch.uint32: "ui32",
    torch.uint64: "ui64",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
    torch.complex64: "complex<f32>",
    torch.complex128: "complex<f64>",
    torch.float8_e5m2: "f8E5M2",
    torch.float8_e4m3fn: "f8E4M3FN",
    torch.float8_e5m2fnuz: "f8E5M2FNUZ",
    torch.float8_e4m3fnuz: "f8E4M3FNUZ",
    torch.float8_e8m0fnu: "f8E8M0FNU",
}

_HEADER = struct.Struct("<8sIIQ")
_VERSION = 1
_WEIGHT_ALIGNMENT = 64


class TensorType(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]

    @classmethod
    def of(cls, name: str, tensor: torch.Tensor) -> "TensorType":
        if tensor.dtype not in DTYPE_NAMES or tensor.layout != torch.strided:
            raise NotImplementedError(
                f"Cannot export {name}: the device has no {tensor.layout} tensors "
                f"of {tensor.dtype}."
            )
        return cls(name, tensor.dtype, tuple(map(int, tensor.shape)))


@dataclasses.dataclass(frozen=True, eq=False)
class ExportedModel:
    """What export() gives. The weights are the program's own tensors, not copies."""

    inputs: tuple[TensorType, ...]
    outputs: tuple[TensorType, ...]
    weights: dict[str, torch.Tensor] = dataclasses.field(repr=False)
    _texts: _core.ExportTexts = dataclasses.field(repr=False)

    def stablehlo(self, target: str | None = None) -> str:
        """The text, for this platform or as lowered for a TPU such as "v6e-8".

        Its @main takes the inputs and then the weights. It gives the outputs and then an int32,
        which is zero unless a check on the device failed.
        """
        if target is None and _core.device_info().platform != "tpu":
            return self._texts.cpu
        if target is not None:
            programs.check_target(target)
        return self._texts.tpu

    def compile_for(self, target: str) -> programs.Estimate:
        """Compiles with libtpu, which needs no TPU. Raises OutOfMemoryError if it does not fit."""
        return programs.compile_text_for(self.stablehlo(target or ""), target)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file. Whatever was at the path stays there until the new file is whole."""
        path = Path(path)
        temporary = path.with_name(f".torchtpu-{secrets.token_hex(8)}.tmp")
        try:
            with temporary.open("xb") as file:
                self._write(file)
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)

    def _write(self, file: BinaryIO) -> None:
        checksum = 0
        file.seek(_HEADER.size)
        for part in self._parts(file):
            checksum = zlib.crc32(part, checksum)
            file.write(part)
        size = file.tell()
        file.seek(0)
        file.write(_HEADER.pack(b"TORCHTPU", _VERSION, checksum, size))

    def _parts(self, file: BinaryIO) -> Iterator[bytes | memoryview]:
        weights = [TensorType.of(name, weight) for name, weight in self.weights.items()]
        yield from map(_describe, (self.inputs, self.outputs, weights))
        yield from map(_string, self._texts)
        for weight in self.weights.values():
            yield bytes(-file.tell() % _WEIGHT_ALIGNMENT)
            data = row_major(weight)
            yield memoryview((ctypes.c_char * data.nbytes).from_address(data.data_ptr()))


def row_major(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor's values on the host, in the layout of the file and of the C interface."""
    return tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()


def _numbers(*numbers: int) -> bytes:
    return struct.pack(f"<{len(numbers)}Q", *numbers)


def _string(text: str) -> bytes:
    encoded = text.encode()
    return _numbers(len(encoded)) + encoded + b"\0"


def _describe(tensors: Sequence[TensorType]) -> bytes:
    return _numbers(len(tensors)) + b"".join(
        _string(name) + _string(DTYPE_NAMES[dtype]) + _numbers(len(shape), *shape)
        for name, dtype, shape in tensors
    )
