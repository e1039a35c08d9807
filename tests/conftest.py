"""What every test shares: no CPU fallback, the three modes, and scripts in a fresh process."""

import gc
import os
import subprocess
import sys
import textwrap
import traceback

import pytest
import torch

from tests.namespaces import two_hosts  # noqa: F401 (a fixture)
from torch_tpu import _core
from torch_tpu._startup import _platform, _runtime, _settings  # also asks for the device

os.environ.setdefault("TORCH_TPU_FALLBACK", "error")
os.environ["TORCH_TPU_CACHE_DIR"] = "off"  # tests count compiles


def pytest_addoption(parser):
    text = "have libtpu compile each program that a test runs, for a target such as v6e-1"
    parser.addoption("--compile-for", metavar="TARGET", help=text)


def pytest_runtest_setup(item):
    needed = {name for mark in item.iter_markers("needs") for name in mark.args}
    assert needed <= set(_core.optimizations())
    if off := needed & _settings.disabled(_core.optimizations()):
        pytest.skip(f"it needs {', '.join(sorted(off))}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A test marked `libtpu` is excused the product's complaint that it is missing, and no more."""
    try:
        return (yield)
    except Exception as error:
        is_excused = item.get_closest_marker("libtpu") and not _platform.find_libtpu()
        if is_excused and "needs libtpu" in "".join(traceback.format_exception(error)):
            pytest.skip("libtpu is not installed")
        raise


def pytest_terminal_summary(terminalreporter):
    skipped = terminalreporter.stats.get("skipped", [])
    if count := sum("libtpu" in str(report.longrepr[2]) for report in skipped):
        terminalreporter.write_line(
            f"{count} of the skipped tests need libtpu, so no TPU compiler saw their programs.",
            yellow=True,
        )


@pytest.fixture(scope="session")
def compiled_texts():
    return set()


@pytest.fixture(autouse=True)
def compile_for_a_tpu(request, compiled_texts):
    target = request.config.getoption("--compile-for")
    if target is None:
        yield
        return
    with torch.tpu.capture() as programs:
        yield
    for program in programs:
        if (text := program.stablehlo(target)) not in compiled_texts:
            compiled_texts.add(text)
            program.compile_for(target)


@pytest.fixture(params=["debug", "strict", "fused"])
def mode(request):
    """Runs the test in each eager mode."""
    with torch.tpu.set_eager_mode(request.param):
        yield request.param


@pytest.fixture(autouse=True)
def set_bounds():
    """Takes a value of TORCH_TPU_BOUNDS. No test's work earns bounds or a compile for another."""

    def apply(name):
        _runtime.configure()  # or opening the device would undo it
        _core.set_bounding(name)

    apply("auto")
    return apply


@pytest.fixture
def disable():
    """Takes names of TORCH_TPU_DISABLE, and forgets the programs that were made without them."""

    def apply(*names):
        _runtime.open_device()
        _core.disable(names)
        _core.call("tt_clear_programs")

    yield apply
    apply(*_settings.disabled(_core.optimizations()))


@pytest.fixture
def allow_fallback(monkeypatch):
    monkeypatch.setenv("TORCH_TPU_FALLBACK", "warn")


@pytest.fixture
def no_garbage():
    """For tests that count bytes: earlier tests' cycles may hold tensors, and die at any time."""
    gc.collect()


@pytest.fixture
def fresh_dynamo():
    """Forgets what torch.compile has compiled and counted."""
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()


@pytest.fixture
def run_script(tmp_path):
    """Runs source text as script.py in a new process, and returns the CompletedProcess.

    Keyword arguments are environment variables; None unsets one. The script must succeed unless
    `check` is false.
    """

    def run(source, *, check=True, timeout=300, **variables):
        script = tmp_path / "script.py"
        script.write_text(textwrap.dedent(source).lstrip("\n"))
        environment = os.environ | {"TORCH_TPU_CACHE_DIR": "off"} | variables
        result = subprocess.run(
            [sys.executable, script],
            env={name: str(value) for name, value in environment.items() if value is not None},
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=timeout,
        )
        assert not check or result.returncode == 0, result.stdout + result.stderr
        return result

    return run


@pytest.fixture
def mock_pci(tmp_path):
    """Makes a sysfs folder of PCI devices from (vendor, device) pairs, and returns its path."""

    def make(*devices):
        folder = tmp_path / "pci"
        folder.mkdir()
        for slot, (vendor, device) in enumerate(devices):
            entry = folder / f"0000:00:{slot:02x}.0"
            entry.mkdir()
            (entry / "vendor").write_text(f"{vendor:#06x}\n")
            (entry / "device").write_text(f"{device:#06x}\n")
        return folder

    return make
