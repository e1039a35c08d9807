"""Importing: autoload, opting in, forks, and a bridge that does not match PyTorch."""

import importlib.metadata
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import torch_tpu
import torchtpu
from torch_tpu._startup import _bridge

pytestmark = pytest.mark.not_strict

WORKS = 'assert (torch.ones(2, device="tpu") * 3).tolist() == [3, 3]'

# Autoload is off, so that the script can dress PyTorch up before it does what `import torch` does.
AUTOLOAD_BY_HAND = """
        import sys, torch

        def autoload():
            torch.__spec__._initializing = True
            torch._import_device_backends()
            torch.__spec__._initializing = False
"""


def test_autoload_is_light_and_cpu_work_opens_nothing(run_script):
    result = run_script(
        """
        import os, sys, torch

        assert torch.accelerator.current_accelerator().type == "tpu"
        assert not {"torch._dynamo", "torch_tpu._ops._decompositions", "libtpu"} & set(sys.modules)
        torch.manual_seed(7)
        assert torch.tpu.is_available() and torch.tpu.initial_seed() == 7
        torch.tpu.set_rng_state(torch.tpu.get_rng_state())
        torch.tpu.synchronize()
        assert torch.tpu.memory_allocated() == 0 and torch.tpu.stats()["ops"] == 0
        model = torch.nn.Linear(2, 2)
        model(torch.ones(2)).sum().backward()
        torch.optim.Adam(model.parameters()).step()
        torch.compile(model, backend="aot_eager")(torch.ones(2)).sum().backward()
        assert not torch.tpu.is_initialized() and not torch.tpu._initialized
        assert "xla_cpu_pjrt" not in open("/proc/self/maps").read()

        os.environ["TORCH_TPU_PLATFORM"] = "cpu"
        assert torch.ones(1, device="tpu").item() == 1 and torch.tpu._initialized
        """,
        TORCH_TPU_PLATFORM="nonsense",
    )
    assert result.stderr == ""


@pytest.mark.parametrize(
    ("imports", "autoload"),
    [("torch_tpu, torch", "1"), ("torchtpu, torch", "0"), ("torch, torchtpu", "0")],
)
def test_importing_opts_in(run_script, imports, autoload):
    run_script(f"import {imports}\n{WORKS}", TORCH_DEVICE_BACKEND_AUTOLOAD=autoload)


def test_an_unsupported_torch_stays_usable(run_script):
    result = run_script(
        f"""{AUTOLOAD_BY_HAND}
        torch.__version__ = "2.9.1"
        autoload()
        assert not hasattr(torch, "tpu") and torch._C._get_privateuse1_backend_name() != "tpu"
        torch.ones(2, requires_grad=True).sum().backward()
        try:
            import torch_tpu
        except ImportError as error:
            print(error)
        """,
        TORCH_DEVICE_BACKEND_AUTOLOAD="0",
        TORCH_TPU_PLATFORM="cpu",
    )
    for output in (result.stdout, result.stderr):
        assert "supports PyTorch 2.11 to 2.16, not 2.9.1" in output


def test_the_alias_gives_the_same_modules():
    import torchtpu._internal.execution_mode as aliased
    from torchtpu.tpu import modes

    assert aliased is sys.modules["torch_tpu._internal.execution_mode"]
    assert aliased.__spec__.name == "torch_tpu._internal.execution_mode"
    assert modes is torch.tpu.modes and torchtpu.tpu is torch.tpu
    assert torchtpu.__version__ == torch_tpu.__version__ == importlib.metadata.version("torchtpu")
    with pytest.raises(ModuleNotFoundError, match="torchtpu.nothing"):
        importlib.import_module("torchtpu.nothing")


def test_use_after_fork(run_script):
    run_script(
        f"""
        import multiprocessing
        import torch, torch_tpu

        def in_child(function):
            child = multiprocessing.get_context("fork").Process(target=function)
            child.start()
            child.join()
            assert child.exitcode == 0

        def works():
            {WORKS}

        def is_refused():
            for use in (lambda: torch.ones(2, device="tpu"), lambda: x + 1, x.cpu, torch.tpu.init):
                try:
                    use()
                except RuntimeError as error:
                    assert "fork" in str(error) and "spawn" in str(error), error
                else:
                    raise AssertionError(use)
            torch.manual_seed(0)
            torch.optim.SGD([torch.ones(1, requires_grad=True)]).step()
            torch.optim.SGD([x]).step()

        in_child(works)
        x = torch.ones(2, device="tpu") + 1
        torch.optim.SGD([x])
        in_child(is_refused)
        loader = torch.utils.data.DataLoader(torch.arange(4.0), 2, num_workers=1)
        assert [(x + batch.to("tpu")).tolist() for batch in loader] == [[2, 3], [4, 5]]
        """
    )


@pytest.fixture
def other_torch(monkeypatch, tmp_path):
    """Another release, an empty cache, and a compiler that logs its runs and copies our bridge."""
    compiler = tmp_path / "compiler"
    compiler.write_text(
        f'#!/bin/sh\necho "$@" >> "{tmp_path}/runs"\nfor output; do :; done\n'
        f'cp "{torch_tpu._C.__file__}" "$output"\n'
    )
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(torch, "__version__", "2.14.99")
    loaded = []
    monkeypatch.setattr(_bridge.ctypes, "CDLL", loaded.append)
    return loaded


def test_the_bridge_is_rebuilt_once_for_another_torch(other_torch, tmp_path, capsys):
    with ThreadPoolExecutor(4) as ranks:
        (path,) = set(ranks.map(lambda _: _bridge.prepare(), range(4)))
    assert path.is_relative_to(tmp_path / "cache/torch_tpu") and path.is_file()
    assert set(other_torch) == {str(path)}, "the mismatched bridge was loaded"
    assert (tmp_path / "runs").read_text().count("-shared") == 1
    assert capsys.readouterr().err.count("building the bridge for PyTorch 2.14.99") == 1


@pytest.mark.parametrize(
    ("compiler", "message"), [("no-such-c++", "was not found"), (shutil.which("false"), "failed")]
)
def test_a_rebuild_that_cannot_work(other_torch, monkeypatch, tmp_path, compiler, message):
    monkeypatch.setenv("CXX", compiler)
    with pytest.raises(ImportError, match=f"2.14.99.*{message}"):
        _bridge.prepare()
    assert not other_torch and not list(tmp_path.rglob("*.so"))


def run_info(folder=None):
    command = [sys.executable, "-m", "torchtpu", "info"]
    return subprocess.run(command, capture_output=True, text=True, cwd=folder, timeout=120)


def test_info_on_a_sound_set_up(monkeypatch):
    monkeypatch.setenv("TORCH_TPU_PLATFORM", "cpu")
    result = run_info()
    assert result.returncode == 0, result.stdout + result.stderr
    for words in (torch.__version__, "xla_cpu_pjrt.so", "cpu (not a TPU)", "No problem found"):
        assert words in result.stdout


def test_info_survives_a_plugin_that_crashes(monkeypatch, tmp_path):
    source = "int raise(int); void *GetPjrtApi(void) { raise(9); return 0; }"
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "plugin.so"]
    subprocess.run(command, input=source, text=True, check=True)
    monkeypatch.setenv("TORCH_TPU_PLUGIN", str(tmp_path / "plugin.so"))
    result = run_info()
    assert result.returncode == 1
    assert f"{tmp_path}/plugin.so\n" in result.stdout and "ended in: Killed" in result.stdout


@pytest.fixture
def site(monkeypatch, tmp_path):
    """A copy of both packages that is first on a child's path, for a test to damage."""
    for package in (torch_tpu, torchtpu):
        shutil.copytree(Path(package.__file__).parent, tmp_path / package.__name__)
    (tmp_path / "sitecustomize.py").write_text(  # an editable install's finder overrules the path
        "import sys; sys.meta_path[:] = [f for f in sys.meta_path if 'ScikitBuild' not in repr(f)]"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    return tmp_path


def test_info_on_a_broken_bridge(site):
    (site / "torch_tpu" / Path(torch_tpu._C.__file__).name).write_text("damaged")
    result = run_info(site)
    assert result.returncode == 1
    assert "cannot load torchtpu's bridge" in result.stdout


def test_googles_package_installed_over_ours(site, run_script):
    (site / "torch_tpu/__init__.py").write_text("")
    (site / "torch_tpu-0.2.0.dist-info").mkdir()
    (site / "torch_tpu-0.2.0.dist-info/METADATA").write_text("Name: torch-tpu\nVersion: 0.2.0\n")
    result = run_info(site)
    assert result.returncode == 1
    assert "torch-tpu 0.2.0 is installed too" in result.stdout and "pip uninstall" in result.stdout
    assert "Google's torch-tpu" in run_script("import torchtpu", check=False).stderr
