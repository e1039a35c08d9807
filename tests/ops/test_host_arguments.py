"""Arguments that the CPU accepts: indices on the host, and expanded tensors that are written."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

ROWS, PLACES = torch.tensor([2, 0]), torch.tensor([[1, 0], [0, 1]])

INDEXED = {
    "fill": lambda x: [x.index_fill(0, ROWS, 2), x.clone().index_fill_(1, torch.tensor(1), 5)],
    "select": lambda x: [x.index_select(0, ROWS), x.index_select(0, ROWS[0]), x.take(ROWS)],
    "write": lambda x: [
        *(x.index_add(0, ROWS, x[:2]), x.index_copy(0, ROWS, x[1:]), x.put(ROWS, x[0])),
        x.index_reduce(0, ROWS, x[:2] + 0.5, "amax"),
    ],
    "gather and scatter": lambda x: [
        *(x.gather(1, PLACES), x.scatter(0, PLACES, x[1:]), x.scatter_add(0, PLACES, x[1:])),
        x.scatter_reduce(0, PLACES, x[1:], "sum"),
        x.take_along_dim(PLACES, 0),
    ],
    "embeddings": lambda x: [
        F.embedding(PLACES, x),
        F.embedding_bag(ROWS, x, torch.tensor([0, 1])),
    ],
    "lengths": lambda x: [
        x.repeat_interleave(torch.tensor([2, 0, 1]), 0),
        torch.segment_reduce(x, "sum", lengths=torch.tensor([1, 2])),
    ],
}


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("name", INDEXED)
def test_indices_may_be_on_the_host(name):
    def run(device):
        x = torch.arange(6.0).view(3, 2).to(device).requires_grad_()
        results = INDEXED[name](x)
        assert all(result.device == x.device for result in results)
        return results, torch.autograd.grad(sum(y.square().sum() for y in results), x)

    assert_close(run("tpu"), run("cpu"), check_device=False)


def test_a_sparse_gradient_from_indices_on_the_host():
    table = torch.ones(3, 2, device="tpu", requires_grad=True)
    F.embedding(PLACES, table, sparse=True).sum().backward()
    assert table.grad.is_sparse and table.grad.to_dense().tolist() == [[2, 2], [2, 2], [0, 0]]


def test_indices_that_are_results_must_be_on_the_device():
    x = torch.ones(3, device="tpu")
    with pytest.raises(RuntimeError, match="same device"):
        torch.sort(x, out=(torch.empty_like(x), torch.empty(3, dtype=torch.long)))


@pytest.mark.filterwarnings("ignore:Use of index_fill_ on expanded")
def test_idempotent_writes_to_an_expanded_tensor():
    def run(device):
        bases = [torch.tensor([-1.0, 2.0]).to(device) for _ in range(3)]
        F.threshold_(bases[0].expand(3, 2), 0.5, 0.25)
        for axis in (0, 1):
            bases[1 + axis].expand(3, 2).index_fill_(axis, torch.tensor([1]), 7)
        return [base.cpu() for base in bases]

    assert_close(run("tpu"), run("cpu"))
