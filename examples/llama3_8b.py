"""Trains a model of Llama 3 8B's shape on random tokens, with FSDP2 under torchrun. Try it with

torchtpu check --shapes-only --target v5e-1 examples/llama3_8b.py
"""

import argparse
import os

import torch
import transformers
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

parser = argparse.ArgumentParser()
parser.add_argument("--layers", type=int, default=32)
parser.add_argument("--length", type=int, default=512)
parser.add_argument("--steps", type=int, default=1000)
options = parser.parse_args()

config = transformers.LlamaConfig(
    vocab_size=128256,
    hidden_size=4096,
    intermediate_size=14336,
    num_hidden_layers=options.layers,
    num_attention_heads=32,
    num_key_value_heads=8,
    use_cache=False,
)
model = transformers.LlamaForCausalLM(config)
if "RANK" in os.environ:
    torch.distributed.init_process_group("tpu_dist")
    for part in (*model.model.layers, model):
        fully_shard(part, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
else:
    model.to("tpu")

optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
for step in range(options.steps):
    tokens = torch.randint(config.vocab_size, (1, options.length)).to("tpu")
    loss = model(tokens, attention_mask=torch.ones_like(tokens), labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 100 == 99:
        print(loss.item())
