"""Trains a DLRM with jagged features, whose tables are sharded over the ranks. Start it with
torchrun."""

import argparse
import json

import torch
import torch.distributed as dist
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan
from torchrec.models.dlrm import DLRM

ROWS, WIDTH, BATCH = 100, 16, 16
FEATURES = ["user", "item", "tags"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", default="tpu")
device = torch.device(parser.parse_args().device)
kernel = "unfused_tpu" if device.type == "tpu" else "dense"
dist.init_process_group("tpu_dist" if device.type == "tpu" else "gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()

torch.manual_seed(0)
configs = [
    EmbeddingBagConfig(
        name=name,
        num_embeddings=ROWS,
        embedding_dim=WIDTH,
        feature_names=[name],
        weight_init_min=0.1,
        weight_init_max=0.1,
    )
    for name in FEATURES
]
tables = EmbeddingBagCollection(configs, device=torch.device("meta"))
sharder = EmbeddingBagCollectionSharder()
placement = {
    "user": sharding_plan.table_wise(rank=ranks - 1, compute_kernel=kernel),
    "item": sharding_plan.table_wise(rank=0, compute_kernel=kernel),
    "tags": sharding_plan.row_wise(compute_kernel=kernel),
}
plan = sharding_plan.construct_module_sharding_plan(
    tables, placement, sharder, ranks, ranks, device.type
)
model = DistributedModelParallel(
    DLRM(tables, 4, [WIDTH], [32, 1]),
    device=device,
    plan=ShardingPlan({"sparse_arch.embedding_bag_collection": plan}),
    sharders=[sharder],
)
optimizer = torch.optim.SGD(model.parameters(), 0.5)

losses = []
torch.manual_seed(1 + rank)
for _ in range(8):
    dense, lengths = torch.randn(BATCH, 4), torch.randint(4, (len(FEATURES) * BATCH,))
    ids = torch.randint(ROWS, (int(lengths.sum()),))
    sparse = KeyedJaggedTensor(FEATURES, ids, lengths=lengths).to(device)
    clicks = (lengths[:BATCH] > 1).float().to(device)
    loss = torch.nn.functional.binary_cross_entropy_with_logits(
        model(dense.to(device), sparse)[:, 0], clicks
    )
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
if rank == 0:
    print(json.dumps({"losses": losses}))
dist.destroy_process_group()
