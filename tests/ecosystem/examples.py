"""Runs the programs of examples/ecosystem."""

import json
import os
import subprocess
import sys
from pathlib import Path

from torchtpu._trial.jobs import free_port

FOLDER = Path(__file__).parents[2] / "examples" / "ecosystem"


def output_of(folder, name, *words, ranks=None, before=(), on_cpu=False, **variables):
    """The CPU's run has no "tpu" device, so that no library can pick it."""
    launcher = [
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={ranks}",
        f"--master-port={free_port()}",
        *([Path(__file__).with_name("gloo_rank.py")] if on_cpu else []),
    ]
    command = [
        *before,
        sys.executable,
        *(launcher if ranks else ()),
        FOLDER / name,
        *map(str, words),
    ]
    variables |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    variables |= {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0" if on_cpu else "1"}
    variables.setdefault("TORCH_TPU_PLATFORM", os.environ.get("TORCH_TPU_PLATFORM") or "auto")
    ended = subprocess.run(
        command, cwd=folder, env=os.environ | variables, capture_output=True, text=True, timeout=600
    )
    assert ended.returncode == 0, ended.stdout[-6000:] + ended.stderr[-12000:]
    return ended.stdout + ended.stderr


def results_in(output):
    decode = json.JSONDecoder().raw_decode
    return [
        decode(output, at)[0]
        for at in range(len(output))
        if output.startswith(('{"losses"', '{"device"'), at)
    ]


def on_both(folder, name, *words, **options):
    """Gives the result on the device, and then on the CPU."""
    outputs = (
        output_of(folder, name, "--device", x, *words, on_cpu=x == "cpu", **options)
        for x in ("tpu", "cpu")
    )
    return [results_in(output)[0] for output in outputs]


def check_for(target, folder, name, *words):
    command = [sys.executable, "-m", "torchtpu", "check", "--target", target, "--steps", "4"]
    ended = subprocess.run(
        [*command, "--json", "check.json", FOLDER / name, *words],
        cwd=folder,
        capture_output=True,
        text=True,
    )
    assert ended.returncode == 0, ended.stdout + ended.stderr
    report = json.loads((folder / "check.json").read_text())
    assert report["fits"] and report["launches_per_step"] and not report["fallbacks"]
    return report
