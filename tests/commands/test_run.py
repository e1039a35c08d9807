"""`torchtpu run`, on a script that knows only CUDA."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

pytestmark = [pytest.mark.not_strict, pytest.mark.slow]

SCRIPT = """
import json, sys, threading, torch
import torch.distributed as dist
from torch import nn

device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
torch.cuda.set_device(device)
dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
model = nn.Linear(4, 2).cuda()
model.load_state_dict(saved := torch.load(sys.argv[1]))
model = nn.parallel.DistributedDataParallel(model.to("cuda"), device_ids=[0])
optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.cuda.amp.GradScaler(2.0**8)
losses = []
for _ in range(3):
    with torch.autocast("cuda"):
        result = model(torch.ones(3, 4, device="cuda") + torch.ones(4).cuda(non_blocking=True))
        loss = result.float().square().mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    losses.append(loss.item())
torch.cuda.synchronize()
places = [saved["bias"], result, torch.load(sys.argv[1], map_location="cuda")["bias"]]
thread = threading.Thread(target=lambda: places.append(torch.zeros(1).to("cuda")))
thread.start()
thread.join()
facts = [[x.device.type for x in places], str(result.dtype), scaler.get_scale()]
print(json.dumps([losses, facts, torch.cuda.max_memory_allocated() > 0, sys.argv[2:]]))
sys.exit(5)
"""


def run(*words):
    command = [sys.executable, "-m", "torchtpu", "run", *map(str, words)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.run(command, capture_output=True, text=True, env=environment, timeout=300)


def save_as_cuda_would(state, path):
    torch.save(state, plain := path.with_suffix(".cpu"))
    with zipfile.ZipFile(plain) as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            data = source.read(name)
            target.writestr(name, data.replace(b"X\x03\x00\x00\x00cpu", b"X\x06\x00\x00\x00cuda:0"))


def test_a_cuda_script_trains_on_the_device(tmp_path):
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 2)
    save_as_cuda_would(model.state_dict(), tmp_path / "weights.pt")
    (tmp_path / "train.py").write_text(SCRIPT)
    result = run(tmp_path / "train.py", tmp_path / "weights.pt", "--help")
    assert result.returncode == 5, result.stderr
    losses, *rest = json.loads(result.stdout)
    assert rest == [[["tpu"] * 4, "torch.float16", 256], True, ["--help"]]

    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for loss in losses:
        optimizer.zero_grad()
        (expected := model(torch.full((3, 4), 2.0)).square().mean()).backward()
        optimizer.step()
        assert loss == pytest.approx(expected.item(), rel=5e-3)  # float16 has 11 bits


@pytest.mark.slow
def test_a_script_may_compile_flex_attention(tmp_path):
    (script := tmp_path / "flex.py").write_text("""import torch
from torch.nn.attention.flex_attention import flex_attention
def attend(x):
    x = x.to("cuda")
    return flex_attention(x, x, x, lambda score, b, h, q, k: torch.where(q >= k, score, -9e9))
y = torch.compile(attend, fullgraph=True)(torch.ones(1, 1, 4, 16).cuda())
print(y.device.type, round(y.sum().item()))""")
    result = run(script)
    assert result.stdout == "tpu 64\n", result.stderr


def test_a_crash_shows_only_the_scripts_frames(tmp_path):
    script = tmp_path / "crash.py"
    assert run(script).stderr == f"torchtpu: there is no script {script}\n"
    script.write_text("raise KeyError('lost')")
    result = run(script)
    assert result.returncode == 1
    assert "KeyError: 'lost'" in result.stderr and "runpy" not in result.stderr


def test_cuda_idioms_work_or_say_what_to_use():
    result = run(Path(__file__).with_name("cuda_idioms.py"))
    assert result.returncode == 0, result.stderr
    errors = json.loads(result.stdout)
    assert errors and not any(errors.values()), "\n".join(filter(None, errors.values()))
