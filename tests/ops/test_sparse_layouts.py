"""COO, CSR and CSC matrices as graph and recommendation code uses them, with no fallback."""

import io

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

pytestmark = pytest.mark.filterwarnings("ignore:Sparse (CS|BS|invariant)")

COO, CSR, CSC = LAYOUTS = torch.sparse_coo, torch.sparse_csr, torch.sparse_csc


def numbers(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def with_gaps(rows, columns, seed=0):
    """About half of it is zero, and so is all of one row and one column."""
    matrix = numbers(rows, columns, seed=seed) * (numbers(rows, columns, seed=seed + 9) > 0)
    matrix[1] = matrix[:, 2] = 0
    return matrix


def on_host(results):
    def move(tensor):
        assert tensor.is_tpu
        return tensor.cpu()

    return tree_map_only(torch.Tensor, move, results)


def gradients(function, *inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    result = function(*inputs)
    dense = result.to_dense() if result.layout != torch.strided else result
    return result.detach(), torch.autograd.grad(dense.sin().sum(), inputs)


def reloaded(tensor):
    stream = io.BytesIO()
    torch.save(tensor, stream)
    stream.seek(0)
    return torch.load(stream)


def reweighted(a, values):
    if a.is_sparse:
        return torch.sparse_coo_tensor(a.indices(), values, a.shape)
    return torch.sparse_csr_tensor(a.crow_indices(), a.col_indices(), values, a.shape)


# Functions of two sparse 5 x 4 matrices and a dense 4 x 3 one, and the layouts that the CPU takes.
PROGRAMS = {
    "copies": (LAYOUTS, lambda a, b, x: [a, a.clone(), a.double(), reloaded(a), b.clone().zero_()]),
    "conversions": (
        LAYOUTS,
        lambda a, b, x: [
            *(a.to_dense(), a.to_dense().to_sparse(layout=a.layout), a.t()),
            *(a.to_sparse(layout=layout) for layout in LAYOUTS),
        ],
    ),
    "values": (LAYOUTS, lambda a, b, x: [a.abs().sqrt(), a.relu(), -a, a * 2, a.clone().tanh_()]),
    "products": (
        LAYOUTS,
        lambda a, b, x: [a @ x, x.t() @ a.t(), torch.addmm(x[0], a, x, beta=2, alpha=3)],
    ),
    "vectors": ((COO, CSR), lambda a, b, x: [a @ x[:, 0], torch.mv(a, x[:, 1])]),
    "sums": ((COO, CSR), lambda a, b, x: [a + b, b.to_dense() + a, a.sum(), a * b]),
    "masks": (LAYOUTS, lambda a, b, x: b.to_dense().sparse_mask(a)),
    "sparse products": (
        (COO, CSR),
        lambda a, b, x: (a @ b.t().to_sparse(layout=a.layout)).to_dense(),
    ),
    "similarities": (LAYOUTS, lambda a, b, x: [(a @ b.t()).to_dense(), (a.t() @ b).to_dense()]),
    "sums with a dense matrix": ((CSR, CSC), lambda a, b, x: a + b.to_dense()),
    "gradients of a product": ((COO, CSR), lambda a, b, x: gradients(torch.sparse.mm, a, x)),
    "gradients of the dense factor": (LAYOUTS, lambda a, b, x: gradients(lambda x: a @ x, x)),
    "gradients of edge weights": (
        (COO, CSR),
        lambda a, b, x: gradients(lambda w: torch.sparse.mm(reweighted(a, w), x), a.values()),
    ),
    "gradients of conversions": (
        LAYOUTS,
        lambda a, b, x: gradients(lambda y: y.to_sparse(layout=a.layout), b.to_dense()),
    ),
    "reduced products": (
        (CSR,),
        lambda a, b, x: [
            gradients(lambda a, x, how=how: torch.sparse.mm(a, x, how), a, x)
            for how in ("sum", "mean", "amax", "amin")
        ],
    ),
    "sampled products": (
        (CSR,),
        lambda a, b, x: gradients(
            lambda y, x: torch.sparse.sampled_addmm(a, y, x.t(), beta=2, alpha=3), b @ x, x
        ),
    ),
    "sums of rows": ((CSR,), lambda a, b, x: [a.sum(axis, keepdim=True) for axis in (0, 1)]),
    "degrees": (
        (COO,),
        lambda a, b, x: [gradients(lambda a, d=d: torch.sparse.sum(a, d), a) for d in (0, [0, 1])],
    ),
    "softmax": (
        (COO,),
        lambda a, b, x: [
            gradients(lambda a: torch.sparse.softmax(a, 1), a),
            gradients(lambda a: torch.sparse.log_softmax(a, 0), a),
        ],
    ),
    "selections": (
        (COO,),
        lambda a, b, x: [
            a.index_select(0, torch.tensor([4, 0, 4, 1])).coalesce(),
            *(a[3].coalesce(), a.narrow_copy(1, 1, 3), torch.cat([a, b], 1).coalesce()),
        ],
    ),
    "scaling": ((COO,), lambda a, b, x: [gradients(torch.mul, a, b), a * x[:, 0], a / 2, a**2]),
    "batches": ((COO,), lambda a, b, x: torch.bmm(torch.stack([a, b]), torch.stack([x, -x]))),
    "diagonals": (
        LAYOUTS,
        lambda a, b, x: torch.sparse.spdiags(x, torch.tensor([0, -1, 2, 1]), (4, 3), a.layout),
    ),
}
QUICK = {("copies", CSC), ("products", CSR), ("vectors", COO), ("gradients of a product", CSR)}


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        pytest.param(name, layout, marks=() if (name, layout) in QUICK else pytest.mark.long)
        for name, (layouts, _) in PROGRAMS.items()
        for layout in layouts
    ],
    ids=str,
)
@pytest.mark.parametrize("is_empty", [False, pytest.param(True, marks=pytest.mark.long)])
def test_it_gives_the_cpus_results(name, layout, is_empty):
    def run(device):
        first, second = with_gaps(5, 4) * (not is_empty), with_gaps(5, 4, seed=1)
        matrices = (x.to_sparse(layout=layout).to(device) for x in (first, second))
        return PROGRAMS[name][1](*matrices, numbers(4, 3, seed=2).to(device))

    assert_close(on_host(run("tpu")), run("cpu"))


def test_a_module_moves_with_its_sparse_tensors():
    module = torch.nn.Module()
    for layout in LAYOUTS:
        module.register_buffer(str(layout)[6:], with_gaps(5, 4).to_sparse(layout=layout))
    module.weight = torch.nn.Parameter(with_gaps(3, 4).to_sparse())
    expected = module.state_dict()
    assert_close(on_host(dict(module.to("tpu").state_dict())), dict(expected))


@pytest.mark.filterwarnings("ignore::torch_tpu._ops._fallback.FallbackWarning")
def test_blocks_and_batches_fall_back(allow_fallback):
    def run(device):
        blocks = with_gaps(4, 4).to(device).to_sparse_bsr((2, 2))
        batch = numbers(2, 3, 3).to_sparse_csr().to(device)
        return blocks, blocks @ numbers(4, 3).to(device), batch.to_dense()

    assert_close(on_host(run("tpu")), run("cpu"))


def test_bad_input_is_refused():
    matrix = with_gaps(5, 4).to_sparse_csr().to("tpu")
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        matrix @ torch.ones(3, 3, device="tpu")
    with pytest.raises(RuntimeError, match="same device"):
        matrix @ torch.ones(4, 3)
    parts = (torch.tensor(part).to("tpu") for part in ([0, 1], [7], [1.0]))
    with pytest.raises(RuntimeError, match="col_indices"):
        torch.sparse_csr_tensor(*parts, (1, 2), check_invariants=True)


@pytest.mark.long
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_matrices_of_new_sizes_stop_compiling(layout):
    def step(rows, device):
        matrix = with_gaps(rows, rows - 3, seed=rows).to_sparse(layout=layout).to(device)
        return gradients(lambda x: torch.sparse.mm(matrix, x), numbers(rows - 3, 6).to(device))

    counts = []
    for rows in (46, 39, 44, 37, 42, 40, 45, 38, 43, 41):
        assert_close(on_host(step(rows, "tpu")), step(rows, "cpu"), rtol=1e-4, atol=1e-4)
        counts.append(torch.tpu.stats()["compiles"])
    assert counts[-1] == counts[4]
