"""Writes into a folder the kinds of program that the strict plugin cannot run while it poses.

python -m tests.tpu_programs.write FOLDER
"""

import hashlib
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from tests.compile import test_export
from tests.distributed import test_slices
from tests.engine import test_recompute
from tests.kernels import test_kernels
from tests.quick_compiles import use_quick_compiles
from torch_tpu import _core
from torch_tpu.tpu.distributed import rehearse

TARGETS = ("v5e-8", "v6e-8", "tpu7x-8")
FUNCTIONS = (
    "abs neg sign ceil floor round exp expm1 log log1p sigmoid sqrt rsqrt sin cos tan tanh asin "
    "acos atan sinh cosh asinh acosh atanh erf erfc erfinv lgamma digamma isfinite"
)


def kernels():
    return test_kernels.train("tpu", test_kernels.kernel_loss, steps=1)[1]


def exports():
    makers = test_export.mlp, test_export.cnn, test_export.transformer
    return [test_export.exported(make)[0] for make in makers]


def collectives():
    dtypes = torch.bfloat16, torch.float64, torch.int64, torch.bool, torch.float8_e4m3fn
    with rehearse(8, rank=2), torch.tpu.full_compiles(), torch.tpu.capture() as programs:
        results = [test_slices.every_form(dtype) for dtype in dtypes]
        dist.recv(results[0][0], 1)
        dist.send(results[0][0], 3)
    with rehearse(8):
        return [
            *programs,
            *test_slices.steady_programs(test_slices.shard(test_slices.make_model())),
        ]


def uncommon_ops():
    x = torch.eye(4).to("tpu") / 2
    with torch.tpu.full_compiles(), torch.tpu.capture() as programs:
        results = [getattr(torch, name)(x) for name in FUNCTIONS.split()]
        results += [torch.special.i1e(x), torch.special.zeta(x, x), torch.polygamma(2, x)]
        results += [x.nextafter(-x), x.atan2(-x), x.fmod(-x), x.long() >> 1, x.long() @ x.long()]
        results += [torch.fft.rfft(x), torch.fft.fft(x.double()), torch.linalg.cholesky_ex(x)]
        results += [torch.linalg.solve_triangular(x, x, upper=True), x.topk(2)]
    return programs


def offloads():
    """A step on a device that is all but full."""
    model = test_recompute.make_model("tpu")
    x = torch.ones(test_recompute.ROWS, test_recompute.WIDTH).to("tpu")
    with torch.tpu.full_compiles(), torch.tpu.capture() as programs:
        model(x).sum().backward()
    for target in TARGETS:
        full = _core.describe_target(target).memory_bytes
        fitted = _core.FittedProgram(programs[-1]._handle, target, full)
        yield _core.program_text(fitted.handle, target)


def main(folder):
    use_quick_compiles()
    folder.mkdir(parents=True, exist_ok=True)
    texts = {"offloads": {*offloads()}}
    for kind in (kernels, exports, collectives, uncommon_ops):
        texts[kind.__name__] = {each.stablehlo(target) for each in kind() for target in TARGETS}
    for label, of_kind in texts.items():
        for text in of_kind:
            name = hashlib.sha256(text.encode()).hexdigest()[:16]
            (folder / f"{label}-{name}.mlir").write_text(text)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
