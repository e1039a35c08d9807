"""Checks that the core's includes point one way, and that its state is passed, not global."""

import argparse
import graphlib
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

# From the bottom up. A folder may include its own headers and those of the folders before it.
LAYERS = (
    *("base", "ir", "cost", "ops", "runtime"),
    *("engine/values", "engine/record", "engine/ranks", "engine/policy", "engine/program"),
    *("engine/observe", "engine/launch", "engine/distributed", "engine/api", "export"),
)
# A policy reads only what it is given, and what looks on must not reach a decision.
BANNED = {
    "engine/policy": ("runtime/", "engine/ranks/", "base/timeline.h"),
    "runtime": ("ir/", "ops/"),
}
MAX_VARIABLES = 20


def layer_of(path: str) -> int | None:
    return next((i for i, layer in enumerate(LAYERS) if path.startswith(f"{layer}/")), None)


def include_faults(core: Path) -> Iterator[str]:
    """A module is a header together with the source file of the same name."""
    uses: dict[str, set[str]] = {}
    for file in sorted(core.rglob("*.[ch]")):
        path = file.relative_to(core).as_posix()
        if (layer := layer_of(path)) is None:
            yield f"{path} is in no layer. Add its folder to LAYERS in tools/layers.py."
            continue
        for header in re.findall(r'(?m)^#include "(.+/.+)"', file.read_text()):
            if (layer_of(header) or 0) > layer or header.startswith(BANNED.get(LAYERS[layer], ())):
                yield f"{path} may not include {header}."
            if header[:-2] != path[:-2]:
                uses.setdefault(path[:-2], set()).add(header[:-2])
    try:
        graphlib.TopologicalSorter(uses).prepare()
    except graphlib.CycleError as error:
        yield f"These include each other in a cycle: {' -> '.join(reversed(error.args[1]))}."


def variables_in(objects: list[Path]) -> list[str]:
    """All that the program can write to, among them static locals and each thread's own."""
    command = ["nm", "--format=sysv", "--defined-only", *map(str, objects)]
    table = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    rows = [line.split("|") for line in table.splitlines() if "|" in line]
    writable = re.compile(r"\.t?(bss|data)(?!\.rel\.ro)")
    return sorted(row[0].strip() for row in rows if writable.match(row[-1]))


def main() -> None:
    parser = argparse.ArgumentParser("python -m tools.layers", description=__doc__)
    parser.add_argument("build", type=Path, help="the folder of a release build")
    build, core = parser.parse_args().build, Path(__file__).parents[1] / "core"
    faults = list(include_faults(core))
    objects = build / "core/CMakeFiles/torchtpu_objects.dir"
    variables = variables_in([objects / f"{x.relative_to(core)}.o" for x in core.rglob("*.c")])
    if len(variables) > MAX_VARIABLES:
        faults.append(f"The core may have {MAX_VARIABLES} variables. It has: {' '.join(variables)}")
    if faults:
        sys.exit("\n".join(faults))
    print(f"The core's layers point one way, and it has {len(variables)} variables.")


if __name__ == "__main__":
    main()
