"""A job over several slices: what libtpu is told, the mesh, and slices that are posed."""

import json
import re

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from tests.distributed import training
from tests.distributed.test_launch import V6E, host  # noqa: F401 (a fixture)
from tests.distributed.test_posed_slice import start_slice, sums_on_a_mesh
from tests.distributed.test_training import mean_losses
from torch_tpu._startup import _launch
from torch_tpu.tpu.distributed import _backend, rehearse, spmd_safe, topology_aware_mesh

pytestmark = pytest.mark.not_strict

SKIP = "SKIP_MEGASCALE_PJRT_CLIENT"
# Rank 14 of 16, on the second host of the second slice.
KUBERNETES = {
    "MEGASCALE_NUM_SLICES": "2",
    "MEGASCALE_SLICE_ID": "1",
    "MEGASCALE_COORDINATOR_ADDRESS": "a",
    "TPU_WORKER_HOSTNAMES": "c,d",
    "LOCAL_WORLD_SIZE": "4",
    "LOCAL_RANK": "2",
    "MASTER_ADDR": "",
    SKIP: "",
}


@pytest.fixture
def worker(host):  # noqa: F811
    return lambda **changes: host(V6E, 4, **KUBERNETES | changes)


def test_each_slice_starts_as_a_job_of_its_own_with_ports_for_the_others(worker):
    worker()
    variables = _launch.worker_variables(14, 16)
    assert (variables["TPU_PROCESS_BOUNDS"], variables["CLOUD_TPU_TASK_ID"]) == ("2,4,1", "6")
    assert variables["TPU_PROCESS_ADDRESSES"].split(",")[6:] == ["d:8072", "d:8073"]
    assert variables["MEGASCALE_COORDINATOR_ADDRESS"] == "a:8080"
    assert (variables["MEGASCALE_PORT"], variables["MEGASCALE_DEBUG_PORT"]) == ("8084", "8085")
    assert SKIP not in variables


@pytest.mark.parametrize(
    ("changes", "coordinator", "port"),
    [
        ({"MEGASCALE_COORDINATOR_ADDRESS": "a:9000", "MEGASCALE_PORT": "7"}, "a:9000", "9004"),
        ({"MEGASCALE_PORT": "8081"}, "a:8081", "8085"),
        ({"MEGASCALE_COORDINATOR_ADDRESS": "", "MASTER_ADDR": "m"}, "m:8080", "8084"),
        ({"MEGASCALE_SLICE_ID": "", "TORCH_TPU_TOPOLOGY": "2x4"}, "a:8080", "8084"),
    ],
)
def test_settings_are_derived_and_survive_a_second_start(
    worker, monkeypatch, changes, coordinator, port
):
    worker(**changes)
    for _ in range(2):
        variables = _launch.worker_variables(14, 16)
        names = ("MEGASCALE_COORDINATOR_ADDRESS", "MEGASCALE_PORT", "MEGASCALE_SLICE_ID")
        assert [variables[name] for name in names] == [coordinator, port, "1"]
        for name, value in variables.items():
            monkeypatch.setenv(name, value)


@pytest.mark.parametrize(("rank", "size"), [(6, 8), (0, 1)])
def test_a_job_within_one_of_the_slices_waits_for_no_other(worker, rank, size):
    worker()
    variables = _launch.worker_variables(rank, size)
    assert variables[SKIP] == "true" and "MEGASCALE_PORT" not in variables


def test_the_launch_helper_describes_one_slice(worker):
    worker()
    variables = _launch.job_variables(4, 4)
    assert variables["TORCH_TPU_TOPOLOGY"] == "2,4,1"
    assert len(variables["TORCH_TPU_SLICEBUILDER_ADDRESSES"].split(",")) == 8


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"MEGASCALE_NUM_SLICES": "3"}, "is 3 and by its hosts a slice has 8 ranks, .* size is 16"),
        ({"MEGASCALE_NUM_SLICES": "two"}, "MEGASCALE_NUM_SLICES should be a whole number"),
        ({"MEGASCALE_NUM_SLICES": ""}, "several slices needs MEGASCALE_NUM_SLICES"),
        ({"TORCH_TPU_TOPOLOGY": "2x2"}, "by TORCH_TPU_TOPOLOGY a slice has 4 ranks"),
        ({"MEGASCALE_SLICE_ID": "0"}, "is 0, but rank 14 belongs to slice 1"),
        ({"MEGASCALE_COORDINATOR_ADDRESS": ""}, "needs rank 0's host"),
        ({"MEGASCALE_COORDINATOR_ADDRESS": "a:b"}, "and not 'a:b'"),
        ({"MEGASCALE_COORDINATOR_ADDRESS": "a:65533"}, "cannot have ports 65537 and 65538"),
        ({"MEGASCALE_PORT": "8068"}, "cannot have ports 8072 and 8073"),
        ({SKIP: "true"}, "would keep apart"),
    ],
)
def test_wrong_settings_are_named(worker, changes, message):
    worker(**changes)
    with pytest.raises(ValueError, match=message):
        _launch.worker_variables(14, 16)


@pytest.mark.parametrize(
    ("shape", "crossing", "slices"),
    [
        ((4, 2), None, [[0, 0], [0, 0], [1, 1], [1, 1]]),
        ((1, 2, 4), None, [[[0] * 4, [1] * 4]]),
        ((2, 4), (1, 2), [[0, 0, 1, 1], [0, 0, 1, 1]]),
    ],
)
def test_the_outer_axis_crosses_the_slices_unless_another_is_named(shape, crossing, slices):
    with rehearse(8, slices=2):
        mesh = topology_aware_mesh(shape, dcn_mesh_shape=crossing)
    assert (mesh // 4).tolist() == slices and sorted(mesh.flatten().tolist()) == list(range(8))


@pytest.mark.parametrize(
    ("shape", "crossing", "message"),
    [
        ((3, 4), None, "cannot be divided among slices"),
        ((3, 4), (1, 1), "number of slices, 2"),
        ((3, 4), (2,), "needs 2 sizes"),
    ],
)
def test_a_mesh_that_does_not_suit_the_slices_is_refused(shape, crossing, message):
    with rehearse(12, slices=2), pytest.raises(ValueError, match=message):
        topology_aware_mesh(shape, dcn_mesh_shape=crossing)


def test_hybrid_sharding_sends_only_sums_of_gradients_between_slices():
    with rehearse(8, 5, slices=2):
        mesh = DeviceMesh("tpu", topology_aware_mesh((2, 4)), mesh_dim_names=("copies", "shards"))
        model = torch.distributed.fsdp.fully_shard(torch.nn.Linear(8, 8).to("tpu"), mesh=mesh)
        torch.tpu.synchronize()
        with torch.tpu.full_compiles(), torch.tpu.capture() as programs:
            spmd_safe(lambda: model(torch.ones(2, 8, device="tpu")).square().sum().backward())()
        (program,) = programs
    found = re.findall(
        r"stablehlo\.(all_\w+|reduce_scatter)(?s:.*?)replica_groups = dense<(.*?)>",
        program.stablehlo("v6e-8"),
    )
    crosses = {
        (name, any(len({rank // 4 for rank in group}) > 1 for group in json.loads(groups)))
        for name, groups in found
    }
    assert crosses == {("all_gather", False), ("reduce_scatter", False), ("all_reduce", True)}


def start_two_slices(folder, size, **changes):
    def settings(rank):
        return {
            "MEGASCALE_NUM_SLICES": "2",
            "MEGASCALE_SLICE_ID": str(2 * rank // size),
            "MEGASCALE_COORDINATOR_ADDRESS": "localhost",
            "TORCH_TPU_DEVICES_PER_HOST": str(size // 2),
        } | changes

    return start_slice(folder, "v6e", size, settings)


def describe_and_sum():
    ids = [device.id for device in _backend.rank_devices()]
    return ids, *sums_on_a_mesh()


def train_hybrid():
    mesh = DeviceMesh("tpu", topology_aware_mesh((2, 2)), mesh_dim_names=("copies", "shards"))
    model = training.shard_fully(training.make_model("llama", 2).to("tpu"), mesh)
    trainer = training.Trainer(model, training.whole_share())
    return [trainer.step(step).item() for step in range(training.STEPS)]


@pytest.fixture(scope="module")
def two_slices(tmp_path_factory):
    ranks = start_two_slices(tmp_path_factory.mktemp("slices"), 4)
    yield ranks
    ranks.stop()


@pytest.mark.long
def test_a_mesh_over_two_posed_slices_runs_as_one_program(two_slices):
    for rank, result in enumerate(two_slices.run(4, describe_and_sum, carrier="auto")):
        ids, mesh, programs, sums = result
        assert ids == [100001, 100000, 200001, 200000]
        assert mesh == [[1, 0], [3, 2]] and programs == 1
        assert sums == [2 ** (rank % 2) * 5, 3 * 4 ** (rank // 2)]


@pytest.mark.long
def test_training_over_two_posed_slices_gives_one_processs_losses(two_slices):
    expected = pytest.approx(training.single_process_losses("llama", 2), rel=1e-4)
    assert mean_losses(two_slices.run(4, train_hybrid, carrier="auto")) == expected
    results = two_slices.run(4, training.train, "ddp", "llama", False, carrier="auto")
    assert mean_losses(losses for losses, _ in results) == expected


@pytest.mark.long
def test_slices_that_libtpu_has_not_joined_fail_at_set_up(tmp_path):
    ranks = start_two_slices(tmp_path, 2, LIBTPU_INIT_ARGS="--megascale_port=-1")
    with pytest.raises(AssertionError, match="should be in slice 0, but libtpu puts it in none"):
        ranks.run(2, dist.get_rank, carrier="auto")
