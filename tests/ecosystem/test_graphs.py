"""torch_geometric's models, on edge lists and on sparse adjacency matrices."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

geometric = pytest.importorskip("torch_geometric")

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore:.*[Ss]parse")]

FEATURES, CLASSES = 6, 3
MODELS = {
    "GCN": lambda: geometric.nn.GCN(FEATURES, 12, 2, CLASSES),
    "GraphSAGE": lambda: geometric.nn.GraphSAGE(FEATURES, 12, 2, CLASSES),
    "GAT": lambda: geometric.nn.GAT(FEATURES, 12, 2, CLASSES, heads=2),
}
LAYOUTS = {"edges": None, "coo": torch.sparse_coo, "csr": torch.sparse_csr}
STEPS, SETTLED = 24, 14


def graph(step, layout):
    """Each step has another number of nodes and of edges. Some are loops, and some repeat."""
    generator = torch.Generator().manual_seed(step)
    nodes, edges = 61 - 7 * step % 24, 190 - 11 * step % 37
    x = torch.randn(nodes, FEATURES, generator=generator)
    links = torch.randint(nodes, (2, edges), generator=generator)
    if layout is not None:
        links = geometric.utils.to_torch_sparse_tensor(links.flip(0), size=nodes, layout=layout)
    return geometric.data.Data(x=x, y=x[:, :CLASSES].argmax(1), links=links)


def train(name, layout, device):
    torch.manual_seed(0)
    model = MODELS[name]().to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)
    losses, compiles = [], []
    for step in range(STEPS):
        data = graph(step, layout).to(device)
        loss = F.cross_entropy(model(data.x, data.links), data.y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        compiles.append(torch.tpu.stats()["compiles"])
    return losses, model.cpu().state_dict(), compiles


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", MODELS)
def test_training_follows_the_cpu_and_stops_compiling(name, layout):
    *expected, _ = train(name, LAYOUTS[layout], "cpu")
    *ours, compiles = train(name, LAYOUTS[layout], "tpu")
    assert_close(ours, expected, rtol=1e-4, atol=1e-4)
    assert compiles[-1] == compiles[SETTLED], compiles
