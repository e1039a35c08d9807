"""Gathers what a machine without xla-cpu-pjrt lacks: PJRT's header, and XLA's CPU plugin.

Neither PyTorch nor jaxlib has the header, and jaxlib's CPU client is no PJRT plugin.
"""

import argparse
import importlib.util
import lzma
import shutil
import subprocess
import tempfile
from pathlib import Path

from bench.accelerator import ROOT, StageError

FOLDER = ROOT / "build" / "accelerator-kit"
MAX_BYTES = 40 << 20
HEADER = "pjrt_c_api.h"
PLUGIN = "xla_cpu_pjrt.so"
PACKED_PLUGIN = f"{PLUGIN}.xz"
PACKAGE = "xla_plugins.xla_cpu_pjrt"

_FILTERS = [{"id": lzma.FILTER_X86}, {"id": lzma.FILTER_LZMA2, "preset": 9, "pb": 0}]


def installed_package() -> Path | None:
    try:
        spec = importlib.util.find_spec(PACKAGE)
    except ModuleNotFoundError:  # its parent is missing too
        return None
    folders = list(spec.submodule_search_locations or []) if spec else []
    return Path(folders[0]) if folders else None


def header_folder(kit: Path) -> Path:
    if package := installed_package():
        return package / "include"
    if (kit / HEADER).is_file():
        return kit
    raise StageError(
        f"there is no {HEADER} in {kit}, and xla-cpu-pjrt is not installed. Run `make "
        "accelerator-kit` on a machine with a package index, and bring that folder here."
    )


def provide_cpu_plugin(kit: Path, site: Path) -> None:
    """Unpacks the plugin to where torchtpu looks for it, unless it is installed."""
    plugin = site.joinpath(*PACKAGE.split("."), PLUGIN)
    if installed_package() or plugin.exists():
        return
    if not (kit / PACKED_PLUGIN).is_file():
        raise StageError(
            f"a run on the CPU needs xla-cpu-pjrt, or {PACKED_PLUGIN} in {kit}. `make "
            "accelerator-kit` makes that file, on a machine with a package index."
        )
    plugin.parent.mkdir(parents=True, exist_ok=True)
    partial = plugin.with_suffix(".partial")
    try:
        with lzma.open(kit / PACKED_PLUGIN) as packed, partial.open("wb") as unpacked:
            shutil.copyfileobj(packed, unpacked)
    except (lzma.LZMAError, EOFError) as error:
        raise StageError(f"{kit / PACKED_PLUGIN} is damaged: {error}") from None
    partial.replace(plugin)


def gather(package: Path, kit: Path, header_only: bool) -> int:
    """Returns the kit's size in bytes."""
    kit.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(package / "include" / HEADER, kit / HEADER)
    (kit / PACKED_PLUGIN).unlink(missing_ok=True)
    if not header_only:
        with tempfile.TemporaryDirectory(dir=kit) as scratch:
            stripped, packed = Path(scratch, PLUGIN), Path(scratch, PACKED_PLUGIN)
            subprocess.run(["strip", "-o", stripped, package / PLUGIN], check=True)
            packed.write_bytes(lzma.compress(stripped.read_bytes(), filters=_FILTERS))
            packed.replace(kit / PACKED_PLUGIN)
    return sum(file.stat().st_size for file in kit.iterdir())


def main() -> None:
    parser = argparse.ArgumentParser("make accelerator-kit", description=__doc__)
    parser.add_argument("--header-only", action="store_true", help="enough for a TPU or a GPU")
    options = parser.parse_args()
    if not (package := installed_package()):
        raise SystemExit("xla-cpu-pjrt is not installed. Run: pip install xla-cpu-pjrt==0.0.1")
    if not options.header_only:
        print("Compressing XLA's CPU plugin, which takes a few minutes.", flush=True)
    size = gather(package, FOLDER, options.header_only)
    print(f"{FOLDER} holds {size / 2**20:.1f} MiB.")
    if size > MAX_BYTES:
        raise SystemExit(f"That is over the {MAX_BYTES >> 20} MiB that a kit may take.")


if __name__ == "__main__":
    main()
