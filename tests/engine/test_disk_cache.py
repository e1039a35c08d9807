"""The disk cache, across processes. tests/core/cache_test.c has the rest of its faults."""

import concurrent.futures
import fcntl
import hashlib
import json
import os
import pty
import re
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from torch_tpu import _core
from torch_tpu._cache import _disk_cache
from torch_tpu._startup import _settings
from torchtpu.__main__ import main

pytestmark = pytest.mark.not_strict

SCRIPT = """
import json, sys, torch, torch_tpu

torch.manual_seed(0)
x, weight = torch.randn(8, 8).to("tpu"), torch.randn(8, 8).to("tpu").requires_grad_()
values = [(x @ weight).softmax(0).tolist(), x.sort().values.cumsum(1).tolist()]
values.append(torch.rand(3, device="tpu").tolist())
(x @ weight).tanh().sum().backward()
values.append(weight.grad.tolist())
values.append(x.mul_(3).tolist())
print(json.dumps(torch.tpu.stats() | {"values": values, "arguments": sys.argv[1:]}))
"""
PROGRAMS = 5


def entries(folder):
    return sorted(folder.glob("*.ttx"))


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    path = tmp_path_factory.mktemp("script") / "work.py"
    path.write_text(SCRIPT)
    return path


def run(script, place, *prefix, arguments=(), **variables):
    """What the script printed, with the lines that we said on standard error."""
    settings = {"TORCH_TPU_CACHE_DIR": place, "TORCH_TPU_PLATFORM": "cpu"} | variables
    result = subprocess.run(
        [sys.executable, *prefix, script, *arguments],
        env=os.environ | {name: str(value) for name, value in settings.items()},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout) | {"said": result.stderr.splitlines()}


@pytest.fixture(scope="module")
def cold(script):
    result = run(script, "off")
    assert (result["compiles"], result["disk_hits"]) == (PROGRAMS, 0)
    return result["values"]


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs `torchtpu` in this process, and gives its status and all that it printed."""

    def call(place, *words):
        monkeypatch.setenv("TORCH_TPU_CACHE_DIR", str(place))
        monkeypatch.setattr(sys, "argv", ["torchtpu", *map(str, words)])
        return main(), "".join(capsys.readouterr())

    return call


def test_precompile_fills_the_default_folder(script, cold, tmp_path):
    folder = tmp_path / "new" / "torch_tpu"
    options = ["--steps", "3", "-h"]
    precompile = ("-m", "torchtpu", "precompile")
    first = run(script, "", *precompile, arguments=options, XDG_CACHE_HOME=folder.parent)
    assert first["arguments"] == options
    assert sum("work.py:" in line for line in first["said"]) == PROGRAMS
    assert f"from 0 to {PROGRAMS} programs" in first["said"][-1]
    assert folder.stat().st_mode & 0o777 == 0o700

    second = run(script, "", XDG_CACHE_HOME=folder.parent)
    assert (second["compiles"], second["disk_hits"], second["said"]) == (0, PROGRAMS, [])
    assert first["values"] == second["values"] == cold


def test_eight_processes_compile_once_and_repair_bad_entries(script, cold, tmp_path):
    run(script, tmp_path)
    files = entries(tmp_path)
    truncated, altered, _, newer, unloadable = (file.read_bytes() for file in files)
    junk = b"no executable"
    for file, contents in zip(
        files,
        (
            truncated[:-100],
            altered[:-100] + bytes([altered[-100] ^ 1]) + altered[-99:],
            truncated,  # whole, but another key's
            newer[:8] + struct.pack("<Q", 2) + newer[16:],
            unloadable[:48] + struct.pack("<Q", len(junk)) + hashlib.sha256(junk).digest() + junk,
        ),
        strict=True,
    ):
        file.write_bytes(contents)

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda _: run(script, tmp_path), range(8)))
    assert all(result["values"] == cold and not result["said"] for result in results)
    assert sum(result["compiles"] for result in results) == PROGRAMS
    assert entries(tmp_path) == files


def test_a_bucket_serves_another_host(script, cold, tmp_path):
    url = f"file://{tmp_path}/bucket"
    first = run(script, url, TORCH_TPU_CACHE_SHARED=1, XDG_CACHE_HOME=tmp_path / "one")
    assert len(entries(tmp_path / "bucket")) == first["compiles"] == PROGRAMS
    entries(tmp_path / "bucket")[0].write_bytes(b"torn")
    second = run(script, url, TORCH_TPU_CACHE_SHARED=1, XDG_CACHE_HOME=tmp_path / "two")
    assert (second["compiles"], second["disk_hits"], second["said"]) == (1, PROGRAMS - 1, [])
    assert second["values"] == cold
    assert len(list((tmp_path / "two").rglob("*.ttx"))) == PROGRAMS


def test_a_broken_bucket_costs_one_message(script, cold, tmp_path):
    result = run(script, "nosuchstore://b", TORCH_TPU_CACHE_SHARED=1, XDG_CACHE_HOME=tmp_path)
    (message,) = result["said"]
    assert "bucket" in message and "nosuchstore" in message
    assert result["values"] == cold and len(list(tmp_path.rglob("*.ttx"))) == PROGRAMS


@pytest.mark.parametrize(
    ("place", "cause"),
    [
        ("{}/open", "other users can write.*TORCH_TPU_CACHE_SHARED=1"),
        ("{}/file", "Not a directory"),
        ("file://{}/bucket", "URL.*TORCH_TPU_CACHE_SHARED=1"),
    ],
)
def test_a_refusal_is_one_message(monkeypatch, capsys, tmp_path, place, cause):
    (tmp_path / "file").touch()
    (tmp_path / "open").mkdir()
    (tmp_path / "open").chmod(0o777)
    monkeypatch.delenv("TORCH_TPU_CACHE_SHARED", raising=False)
    monkeypatch.setenv("TORCH_TPU_CACHE_DIR", place.format(tmp_path))
    assert _disk_cache.open_for_device() is None
    assert re.fullmatch(f"torchtpu: running without .*{cause}\n", capsys.readouterr().err)
    assert not list((tmp_path / "open").iterdir())


def test_a_shared_folder_can_be_trusted(monkeypatch, tmp_path):
    tmp_path.chmod(0o777)
    monkeypatch.setenv("TORCH_TPU_CACHE_SHARED", "True")
    with _disk_cache.opened(tmp_path) as cache:
        assert _core.cache_usage(cache) == (0, 0, True)


def test_show_and_clear(command, tmp_path):
    others = [tmp_path / name for name in ("notes.txt", "a.ttx", f"{'c' * 64}.ttx.bak")]
    for file in (*others, tmp_path / f"{'a' * 64}.ttx", tmp_path / f"{'b' * 64}.ttx"):
        file.write_bytes(bytes(1500))
    line = f"{tmp_path}: 2 programs (3.0 kB), at most 2.0 GB\n"
    assert command(tmp_path, "cache", "show") == (0, line)
    assert "Removed 2 programs" in command(tmp_path, "cache", "clear")[1]
    assert set(tmp_path.iterdir()) == {*others, tmp_path / "torchtpu.ledger"}
    assert "0 programs" in command(tmp_path / "none", "cache", "show")[1]
    assert not (tmp_path / "none").exists()
    assert command("off", "cache", "show") == (0, "off\n")


def test_precompile_reports_what_stops_it(command, tmp_path):
    script = tmp_path / "fails.py"
    assert command(tmp_path, "precompile", script) == (
        1,
        f"torchtpu: there is no script {script}\n",
    )
    script.write_text("raise SystemExit(3)")
    status, said = command("off", "precompile", script)
    assert status == 1 and "cache is off" in said
    status, said = command(tmp_path, "precompile", script)
    assert status == 3 and "ended with status 3" in said


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2GB", 2 * 10**9),
        ("500 MiB", 500 << 20),
        (' "1.5g"\r', 15 * 10**8),
        ("4\N{NO-BREAK SPACE}Gi", 4 << 30),
        ("1000000", 10**6),
        ("9" * 400, 2**62),
    ],
)
def test_spellings_of_a_size(monkeypatch, text, expected):
    monkeypatch.setenv("TORCH_TPU_CACHE_SIZE", text)
    assert _settings.cache_bytes() == expected


@pytest.mark.parametrize("text", ["1,500 MB", "-1GB", "0", "GB", "2 GBs", "nan", "10%"])
def test_a_wrong_size_is_refused(monkeypatch, text):
    monkeypatch.setenv("TORCH_TPU_CACHE_SIZE", text)
    with pytest.raises(ValueError, match=r"TORCH_TPU_CACHE_SIZE cannot be .* such as 2GB"):
        _settings.validate()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" OFF\r", None),
        ("0", None),
        ("None", None),
        ("./off", Path("off").absolute()),
        ("'~/My Cache'", Path.home() / "My Cache"),
        ("GS://Team/Cache", "gs://Team/Cache"),
    ],
)
def test_spellings_of_a_place(monkeypatch, text, expected):
    monkeypatch.setenv("TORCH_TPU_CACHE_DIR", text)
    assert _settings.cache_place() == expected


def test_a_terminal_hears_of_a_long_wait(script, tmp_path):
    """We claim every key, so the first program waits until the notice has come."""
    ours, theirs = pty.openpty()
    environment = os.environ | {"TORCH_TPU_CACHE_DIR": str(tmp_path), "TORCH_TPU_PLATFORM": "cpu"}
    with (tmp_path / "torchtpu.ledger").open("w") as ledger, open(ours, "rb") as terminal:
        fcntl.lockf(ledger, fcntl.LOCK_EX, 0, 1)
        with subprocess.Popen([sys.executable, script], stderr=theirs, env=environment) as child:
            os.close(theirs)
            line = terminal.readline()
            child.kill()
    assert b"XLA is compiling a program of 2 ops that ends in _softmax(Float[8, 8])" in line
