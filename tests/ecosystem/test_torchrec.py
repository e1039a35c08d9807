import pytest
import torch
from torch.utils._pytree import tree_map_only

from tests.ecosystem import examples

pytestmark = pytest.mark.long

LENGTHS = torch.tensor([[2, 0], [1, 3], [0, 1]])
IDS, WEIGHTS = torch.tensor([9, 0, 4, 27, 3, 8, 1]), torch.arange(7.0)
CALLS = {
    "asynchronous_inclusive_cumsum": (LENGTHS.flatten().int(),),
    "asynchronous_exclusive_cumsum": (LENGTHS.flatten(),),
    "asynchronous_complete_cumsum": (LENGTHS,),
    "offsets_range": (torch.tensor([0, 2, 2, 5]), 7),
    "invert_permute": (torch.tensor([2, 0, 1]).int(),),
    "permute_1D_sparse_data": (torch.tensor([5, 3, 1, 0]).int(), LENGTHS.flatten(), IDS, WEIGHTS),
    "permute_2D_sparse_data": (torch.tensor([1, 1, 0]).int(), LENGTHS, IDS, WEIGHTS, 10),
    "block_bucketize_sparse_features": (
        LENGTHS.flatten(),
        IDS,
        True,
        True,
        torch.tensor([5, 6, 2]),
        2,
        WEIGHTS,
    ),
    "permute_pooled_embs": (
        WEIGHTS[None],
        *map(torch.tensor, ([0, 3, 7], [1, 0], [0, 4, 7], [1, 0])),
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_jagged_ops_give_fbgemms_results(name):
    pytest.importorskip("fbgemm_gpu")
    op = getattr(torch.ops.fbgemm, name)
    actual = op(*tree_map_only(torch.Tensor, lambda x: x.to("tpu"), CALLS[name]))
    torch.testing.assert_close(actual, op(*CALLS[name]), check_device=False)


def test_a_sharded_dlrm_follows_the_cpu(tmp_path):
    ours, expected = examples.on_both(tmp_path, "torchrec_dlrm.py", ranks=2)
    assert ours["losses"] == pytest.approx(expected["losses"], rel=1e-4)


@pytest.mark.libtpu
def test_its_step_compiles_for_a_tpu(tmp_path):
    examples.check_for("v6e-1", tmp_path, "torchrec_dlrm.py")
