"""`torchtpu info`: what is installed, whether the device works, and if not, why.

The device is tried in a child process, so a bridge or plugin that crashes is only one more finding.
"""

import importlib.metadata
import json
import os
import platform
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

Finding = tuple[str, str]

_PROBLEM = "problem"
_PROBE_SECONDS = 600  # time enough to build the bridge
_MARK = "finding: "  # sets the child's findings apart from whatever a plugin prints


def run() -> int:
    """Prints the findings. Returns 1 if any is a problem."""
    findings = [*versions(), *_settings(), *(list(_installation_faults()) or _try_device())]
    width = max(len(name) for name, _ in findings)
    for name, value in findings:
        print(f"{name:{width}}  {value}")
    if any(name == _PROBLEM for name, _ in findings):
        return 1
    print("No problem found.")
    return 0


def _version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def versions() -> Iterator[Finding]:
    for distribution in ("torchtpu", "torch", "xla-cpu-pjrt", "libtpu"):
        yield distribution, _version(distribution) or "not installed"
    yield "python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"


def _settings() -> Iterator[Finding]:
    for name, value in sorted(os.environ.items()):
        if name.startswith(("TORCH_TPU_", "TORCH_DEVICE_BACKEND_AUTOLOAD", "TPU_LIBRARY_PATH")):
            yield "setting", f"{name}={value!r}"


def _installation_faults() -> Iterator[Finding]:
    if version := _version("torch-tpu"):
        yield (
            _PROBLEM,
            f"Google's torch-tpu {version} is installed too, and both own the folder torch_tpu. "
            "Run `pip uninstall torch-tpu torchtpu`, then install only one of them.",
        )
    elif not (Path(__file__).parent.parent / "torch_tpu" / "__init__.py").exists():
        yield (
            _PROBLEM,
            "Files are missing from the folder torch_tpu, as happens when Google's torch-tpu is "
            "uninstalled. Run `pip uninstall torchtpu`, then install it again.",
        )


def _try_device() -> list[Finding]:
    # Run as a file, the child does not import this package, which would register the device.
    command = [sys.executable, "-P", __file__]
    try:
        child = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_PROBE_SECONDS
        )
    except subprocess.TimeoutExpired:
        return [(_PROBLEM, f"The device did not answer within {_PROBE_SECONDS} seconds.")]
    lines = (line.partition(_MARK)[2] for line in child.stdout.splitlines())
    findings = [(name, value) for name, value in map(json.loads, filter(None, lines))]
    if child.returncode:
        cause = signal.strsignal(-child.returncode) if child.returncode < 0 else "an early exit"
        findings.append((_PROBLEM, f"Trying the device ended in: {cause}\n{child.stderr[-2000:]}"))
    return findings


def _probe() -> Iterator[Finding]:
    import torch

    was_autoloaded = "tpu" in vars(torch)
    from torch_tpu import _C, tpu
    from torch_tpu._cache import _disk_cache
    from torch_tpu._startup import _platform

    yield "registered", "by `import torch`" if was_autoloaded else "once a program asks for it"
    yield "bridge", _C.__file__
    chips = _platform.find_chips()
    yield (
        "TPU chips",
        f"{chips.number / chips.devices_per_chip:g} x {chips.name}" if chips.number else "none",
    )
    yield "plugin", str(_platform.choose_plugin().path)

    device = tpu.get_device_properties()
    yield "PJRT API", ".".join(map(str, device.pjrt_version))
    yield "platform", device.platform + ("" if device.platform == "tpu" else " (not a TPU)")
    yield "tpu:0", f"{device.name}, {device.total_memory / 2**30:.1f} GiB"
    yield "eager mode", tpu.get_eager_mode().value
    try:
        yield "disk cache", _disk_cache.describe()
    except RuntimeError as error:
        yield _PROBLEM, f"Every run compiles afresh: {error}."

    answer = (torch.tensor([1.0, 2.0]).to("tpu") * 3).tolist()
    if answer != [3.0, 6.0]:
        yield _PROBLEM, f"The device computed [1, 2] * 3 as {answer}."


def _report(finding: Finding) -> None:
    print(_MARK + json.dumps(finding), flush=True)


if __name__ == "__main__":
    try:
        for found in _probe():
            _report(found)
    except Exception as error:
        _report((_PROBLEM, f"{type(error).__name__}: {error}"))
