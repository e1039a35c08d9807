"""Trains transformers' DeepSeek-V2 at its 16B size, with FSDP2."""

import json
import sys

import torch
import transformers
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

row = json.loads(sys.argv[1])
config = transformers.DeepseekV2Config(
    vocab_size=102400,
    hidden_size=2048,
    intermediate_size=10944,
    moe_intermediate_size=1408,
    num_hidden_layers=27,
    num_attention_heads=16,
    q_lora_rank=None,
    first_k_dense_replace=1,
    n_routed_experts=64,
    n_shared_experts=2,
    num_experts_per_tok=6,
    use_cache=False,
)
torch.distributed.init_process_group("tpu_dist")
with torch.device("meta"):
    model = transformers.DeepseekV2ForCausalLM(config)
model.set_experts_implementation("grouped_mm")
model.gradient_checkpointing_enable()
for part in (*model.model.layers, model):
    fully_shard(part, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
model.to_empty(device="tpu")
optimizer = torch.optim.AdamW(model.parameters())
while True:
    tokens = torch.randint(config.vocab_size, (row["batch_per_device"], row["seq"])).to("tpu")
    model(tokens, attention_mask=torch.ones_like(tokens), labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
