"""Starting jobs: torchrun, restarts, two hosts, and what libtpu is told."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.distributed import training
from torch_tpu._startup import _launch, _platform
from torch_tpu.tpu.distributed import _mesh
from torchtpu._trial.jobs import free_port

pytestmark = pytest.mark.not_strict

GOOGLE, V5P, V6E, V7, V8I = 0x1AE0, 0x0062, 0x006F, 0x0076, 0x0083
BARRIER = "--xla_tpu_use_enhanced_launch_barrier"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
ROOT = Path(__file__).parents[2]


def run_all(commands, **variables):
    settings = {"TORCH_TPU_PLATFORM": "cpu", "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    environment = os.environ | settings | variables
    processes = [
        subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True)
        for command in commands
    ]
    try:
        for process in processes:
            errors = process.communicate(timeout=400)[1]
            assert process.returncode == 0, errors
    finally:
        for process in processes:
            process.terminate()


def job(folder, *arguments):
    return ["-m", "tests.distributed.job", str(folder), *arguments]


def check_losses(folder):
    losses = json.loads((folder / "losses.json").read_text())
    assert losses == pytest.approx(training.single_process_losses("llama", 2), rel=1e-4)


@pytest.mark.long
def test_torchrun_restarts_from_a_checkpoint_after_a_kill(tmp_path):
    launch = ["--nproc-per-node=2", "--max-restarts=1", "--local-addr=127.0.0.1"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    run_all([[*TORCHRUN, *launch, *rendezvous, *job(tmp_path, "kill")]], GLOO_SOCKET_IFNAME="lo")
    assert (tmp_path / "resumed").read_text() == "3"
    check_losses(tmp_path)


@pytest.mark.long
def test_a_job_spans_two_hosts(two_hosts, tmp_path):
    launch = ["--nnodes=2", "--nproc-per-node=1", "--master-addr=10.0.0.1"]
    commands = [
        [*host, *TORCHRUN, *launch, f"--node-rank={rank}", *job(tmp_path)]
        for rank, host in enumerate(two_hosts)
    ]
    run_all(commands, GLOO_SOCKET_IFNAME="wire")
    check_losses(tmp_path)


LAST_COLLECTIVE = """
import sys, torch, torch.distributed as dist

dist.init_process_group("tpu_dist")
# Another thread that wants the GIL now gets it only while the interpreter shuts down.
sys.setswitchinterval(1)
for device in sys.argv[1:]:
    ones = lambda: torch.ones(1 << 17, device=device)
    dist.all_reduce(ones())
    dist.all_gather([ones(), ones()], ones())
"""


@pytest.mark.parametrize("devices", ["tpu cpu", "cpu tpu"])
def test_ranks_end_cleanly_right_after_a_collective(devices, tmp_path):
    (script := tmp_path / "job.py").write_text(LAST_COLLECTIVE)
    launch = ["--nproc-per-node=2", f"--master-port={free_port()}"]
    run_all([[*TORCHRUN, *launch, script, *devices.split()]], GLOO_SOCKET_IFNAME="lo")


def test_a_worker_has_the_device_of_its_local_rank(run_script):
    script = """
        import torch

        torch.tpu.set_device(1)
        x = torch.ones(2, device=torch.device("tpu", 1)) + torch.ones(2).to("tpu")
        print(x.device, x.tolist(), torch.tpu.current_device(), torch.tpu.device_count())
    """
    assert run_script(script, LOCAL_RANK=1, LOCAL_WORLD_SIZE=4).stdout == "tpu:1 [2.0, 2.0] 1 4\n"


def test_fsdp_without_a_group_says_how_to_start_one(monkeypatch):
    from torch.distributed import fsdp

    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(ValueError, match="torchrun.*init_process_group"):
        fsdp.fully_shard(nn.Linear(2, 2).to("tpu"))
    with pytest.raises(ValueError, match="init_process_group"):
        fsdp.FullyShardedDataParallel(nn.Linear(2, 2), device_id=torch.device("tpu"))
    assert not dist.is_initialized()


@pytest.fixture
def host(mock_pci, monkeypatch):
    def make(chip, count, **variables):
        for name in [name for name in os.environ if name.startswith("TPU_")]:
            monkeypatch.delenv(name)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(_platform, "PCI_FOLDER", mock_pci(*[(GOOGLE, chip)] * count))

    return make


def test_libtpus_variables_on_one_host(host):
    host(V6E, 8, LOCAL_RANK="5", LOCAL_WORLD_SIZE="8")
    variables = _launch.worker_variables(5, 8)
    assert variables["TPU_PROCESS_BOUNDS"] == "2,4,1"
    assert variables["TPU_CHIPS_PER_PROCESS_BOUNDS"] == "1,1,1"
    assert variables["TPU_VISIBLE_CHIPS"] == variables["CLOUD_TPU_TASK_ID"] == "5"
    addresses = variables["TPU_PROCESS_ADDRESSES"].split(",")
    assert len(set(addresses)) == 8
    assert addresses[5] == f"localhost:{variables['TPU_PROCESS_PORT']}"
    assert variables["SKIP_MEGASCALE_PJRT_CLIENT"] == "true"
    assert "insecure" not in variables["LIBTPU_INIT_ARGS"]


@pytest.mark.parametrize(
    ("chip", "visible", "device", "bounds"),
    [(V6E, "", "0", "1,1,1"), (V6E, "3", "3", "1,1,1"), (V7, "2,5", "2", "1,1,1,1")],
)
def test_one_process_takes_one_device(host, chip, visible, device, bounds):
    host(chip, 8, TPU_VISIBLE_DEVICES=visible)
    variables = _launch.worker_variables(0, 1)
    assert variables["TPU_VISIBLE_DEVICES"] == variables["TPU_VISIBLE_CHIPS"] == device
    assert variables["TPU_PROCESS_BOUNDS"] == variables["TPU_CHIPS_PER_PROCESS_BOUNDS"] == bounds
    assert variables["ALLOW_MULTIPLE_LIBTPU_LOAD"] == "1"


@pytest.mark.parametrize(
    ("chip", "count", "bounds"), [(V7, 8, "2,2,1,2"), (V8I, 4, "2,1,1,2"), (V8I, 8, "4,1,1,2")]
)
def test_each_entry_of_a_chip_with_two_devices_is_one_rank(host, chip, count, bounds):
    host(chip, count)
    assert _launch.host_device_count() == count
    assert _launch.job_variables(None, None)["TORCH_TPU_TOPOLOGY"] == bounds


def test_addresses_that_are_for_whole_hosts_are_replaced(host):
    host(V7, 8, LOCAL_RANK="5", TPU_PROCESS_ADDRESSES="pod-0:8471")
    variables = _launch.worker_variables(5, 8)
    assert variables["TPU_VISIBLE_DEVICES"] == "5"
    assert variables["TPU_PROCESS_ADDRESSES"].count("localhost") == 8
    assert _launch.worker_variables(0, 1)["TPU_PROCESS_ADDRESSES"] == "localhost:8075"


def test_a_launcher_that_set_up_each_rank_is_left_alone(host, monkeypatch):
    host(V6E, 4, TPU_PROCESS_ADDRESSES="a:1,a:2")
    assert "TPU_VISIBLE_DEVICES" in _launch.worker_variables(1, 2)
    monkeypatch.setenv("TPU_VISIBLE_CHIPS", "1")
    assert not [name for name in _launch.worker_variables(1, 2) if name.startswith("TPU_")]


@pytest.mark.parametrize(("given", "is_told"), [("=true", True), ("", True), ("=false", False)])
def test_the_launch_barrier_that_jax_turns_on_is_turned_off(host, capsys, given, is_told):
    host(V6E, 4, LIBTPU_INIT_ARGS=f"--first=1 {BARRIER}{given} --last=2")
    flags = _launch.worker_variables(1, 4)["LIBTPU_INIT_ARGS"]
    assert flags.split() == ["--first=1", "--last=2", f"{BARRIER}=false"]
    assert ("turning off" in capsys.readouterr().err) == is_told


def test_libtpus_variables_on_many_hosts(host):
    host(V5P, 4, LOCAL_RANK="2", LOCAL_WORLD_SIZE="4", TPU_WORKER_HOSTNAMES=" a, b ,\r\n")
    variables = _launch.worker_variables(6, 8)
    assert (variables["TPU_PROCESS_BOUNDS"], variables["TPU_VISIBLE_CHIPS"]) == ("2,2,2", "2")
    assert variables["TPU_PROCESS_ADDRESSES"].split(",")[6] == f"b:{variables['TPU_PROCESS_PORT']}"
    with pytest.raises(ValueError, match="16 ranks with 4 on each host.* lists 2 hosts"):
        _launch.worker_variables(0, 16)


@pytest.mark.parametrize("topology", ["4,1,1", "4x1", " '4 X 1 x 1'\r"])
def test_the_users_topology_and_addresses_hold(host, topology):
    addresses = "p:1,q:2,r:3,s:4"
    host(V6E, 4, TORCH_TPU_TOPOLOGY=topology, TORCH_TPU_SLICEBUILDER_ADDRESSES=addresses)
    variables = _launch.worker_variables(3, 4)
    assert (variables["TPU_PROCESS_BOUNDS"], variables["TPU_PROCESS_PORT"]) == ("4,1,1", "4")
    with pytest.raises(ValueError, match="4 devices, but the world size is 2"):
        _launch.describe_job(0, 2)


def test_googles_launch_helper(host, monkeypatch):
    from torch_tpu._internal.distributed.launchers import singlehost_wrapper

    host(V6E, 4, TORCH_TPU_TOPOLOGY="", TORCH_TPU_SLICEBUILDER_ADDRESSES="")
    singlehost_wrapper.prepare_tpu_environment()
    assert os.environ["TORCH_TPU_TOPOLOGY"] == "2,2,1"
    assert os.environ["TORCH_TPU_SLICEBUILDER_ADDRESSES"].count("localhost") == 4


def test_a_meshs_axes_follow_the_slices():
    places = [(x, y, 0, 0) for y in range(2) for x in range(4)]
    mesh = _mesh.arrange(places, (2, 4), may_split=False)
    assert sorted(mesh.flatten().tolist()) == list(range(8))
    assert all(len({places[rank][1] for rank in row}) == 1 for row in mesh.tolist())
