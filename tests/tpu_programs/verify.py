"""Parses and verifies each program in a folder, and takes it to HLO as libtpu would first.

It needs only JAX, so that it can run beside another JAX than the tests have:
python tests/tpu_programs/verify.py FOLDER
"""

import re
import sys
from pathlib import Path

import jaxlib
from jax._src.interpreters import mlir
from jaxlib import _jax
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

PRIMITIVES = Path(__file__).parents[2] / "core/ir/prims.h"
# Besides each primitive, the folder must have a program with each of these.
OTHER_KINDS = (
    "tpu_custom_call",
    "LayoutConstraint",
    "annotate_device_placement",
    "tf.aliasing_output",
    "mhlo.num_replicas",
)
UNUSED_BY_RULES = {
    '"chlo.bessel_i1e"',
    '"chlo.polygamma"',
    '"stablehlo.cbrt"',
    '"stablehlo.popcnt"',
}


def verify_program(text):
    with mlir.make_ir_context():
        module = ir.Module.parse(text)
        module.operation.verify()
        bytecode = mlir.module_to_bytecode(module)
    _jax.mlir.serialize_portable_artifact(bytecode, stablehlo.get_current_version())
    _jax.mlir.mlir_module_to_xla_computation(bytecode)


def verify_options(encoded, text):
    options = _jax.CompileOptions.ParseFromString(encoded)
    replicas = re.search(r"mhlo.num_replicas = (\d+)", text)
    assert options.num_replicas == (int(replicas[1]) if replicas else 1)
    assert options.device_assignment.replica_count() == options.num_replicas


def main(folder):
    unseen = {*re.findall(r'"\w+\.\w+"', PRIMITIVES.read_text()), *OTHER_KINDS} - UNUSED_BY_RULES
    paths, faults = sorted(folder.glob("*.mlir")), []
    for path in paths:
        text, options = path.read_text(), path.with_suffix(".options")
        unseen = {kind for kind in unseen if kind not in text}
        try:
            verify_program(text)
            if options.exists():
                verify_options(options.read_bytes(), text)
        except Exception as error:
            faults.append(f"{path}: {error!r:.1000}")
    print(
        f"jaxlib {jaxlib.__version__} accepts {len(paths) - len(faults)} of {len(paths)} programs"
    )
    faults += [f"no program has {kind}" for kind in sorted(unseen)]
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
