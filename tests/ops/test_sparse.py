"""Sparse COO tensors, and embeddings trained with sparse gradients."""

import functools

import pytest
import torch
from torch import nn, optim
from torch.testing import assert_close


def sparse(device):
    indices, values = torch.tensor([[2, 0, 2], [1, 3, 1]]), torch.arange(6.0).view(3, 2)
    return torch.sparse_coo_tensor(indices, values, (3, 4, 2), check_invariants=False).to(device)


def test_transfers():
    moved = sparse("tpu")
    assert moved.is_sparse and moved.device.type == "tpu" and not moved.is_coalesced()
    assert_close(moved.cpu()._indices(), sparse("cpu")._indices())
    assert_close(moved.cpu()._values(), sparse("cpu")._values())


def test_arithmetic():
    def program(device):
        x, dense = sparse(device), torch.arange(24.0).view(3, 4, 2).to(device)
        merged = x.coalesce()
        results = [x, x * 2, x / 4, -x, x + x, merged - merged * 3, dense.sparse_mask(merged)]
        return merged.indices(), dense.add(x, alpha=2), [result.to_dense() for result in results]

    assert_close(program("tpu"), program("cpu"), check_device=False)


@pytest.mark.parametrize("entries", [0, 4])
def test_products_with_dense_matrices(entries):
    indices, values = torch.tensor([[2, 0, 2, 1], [1, 3, 1, 0]]), torch.tensor([1.0, 2, 3, 4])
    parts = indices[:, :entries], values[:entries], (3, 4)

    def program(device):
        matrix = torch.sparse_coo_tensor(*parts, check_invariants=False).to(device)
        x = torch.arange(12.0).view(4, 3).to(device).requires_grad_()
        results = [matrix @ x, x @ matrix, torch.sparse.mm(matrix, x), torch.spmm(matrix, x)]
        results += [torch.addmm(x[0], matrix, x, beta=2, alpha=3)]
        return results, torch.autograd.grad(sum(y.square().sum() for y in results), x)

    assert_close(program("tpu"), program("cpu"), check_device=False)


@pytest.mark.filterwarnings("ignore::torch_tpu._ops._fallback.FallbackWarning")
def test_other_ops_fall_back(allow_fallback):
    def program(device):
        matrix = torch.eye(3).to(device).to_sparse()
        return torch.sparse.mm(matrix, torch.arange(6.0).view(3, 2).to(device)), matrix.sin_()

    assert_close(program("tpu"), program("cpu"), check_device=False)


@pytest.mark.filterwarnings("ignore::torch_tpu._ops._fallback.FallbackWarning")
@pytest.mark.parametrize(
    "write",
    [
        lambda x: x.mul_(2),
        lambda x: x.mul_(torch.tensor([0.5]).to(x.device)),
        lambda x: x.mul_(x.clone()),
        lambda x: x.mul_(x),
        lambda x: torch.sin(x, out=x),
        lambda x: torch.mul(x, x.to_dense(), out=x),
        lambda x: x.tanh_(),
        lambda x: x.transpose_(0, 1),
    ],
)
def test_an_op_writes_its_own_input(write, allow_fallback):
    def program(device):
        x = torch.tensor([[0.0, 2, 0], [3, 0, 1]]).to_sparse().to(device)
        values = x._values()
        assert write(x) is x
        return x.to_dense(), values, x.coalesce().indices()

    assert_close(program("tpu"), program("cpu"), check_device=False)


def test_a_claim_to_be_coalesced_is_checked():
    def make(rows):
        parts = torch.tensor([rows, [1, 0]]).to("tpu"), torch.ones(2).to("tpu"), (2, 2)
        return torch.sparse_coo_tensor(*parts, is_coalesced=True, check_invariants=True)

    assert make([0, 1]).to_dense().tolist() == [[0, 1], [1, 0]]
    with pytest.raises(RuntimeError, match="uncoalesced"):
        make([1, 0])


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize("layer", [nn.Embedding, nn.EmbeddingBag])
@pytest.mark.parametrize(
    "optimizer_type",
    [functools.partial(optim.SGD, momentum=0.9), optim.Adagrad, optim.SparseAdam],
    ids=["SGD", "Adagrad", "SparseAdam"],
)
def test_training(layer, optimizer_type):
    def train(device):
        torch.manual_seed(0)
        model = layer(6, 3, sparse=True).to(device)
        optimizer = optimizer_type(model.parameters(), lr=0.1)
        for batch in ([[1, 4], [4, 0]], [[5, 1], [2, 2]]):
            optimizer.zero_grad()
            model(torch.tensor(batch).to(device)).square().sum().backward()
            optimizer.step()
        assert model.weight.grad.is_sparse
        return model.weight.detach().cpu()

    assert_close(train("tpu"), train("cpu"))
