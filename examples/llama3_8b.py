"""Trains a model of Llama 3 8B's shape on random tokens, with FSDP2 under torchrun. Try it with

torchtpu check --shapes-only --target v6e examples/llama3_8b.py --length 8192
"""

import argparse
import os

import torch
import transformers
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

parser = argparse.ArgumentParser()
parser.add_argument("--70b", action="store_true", dest="is_large", help="take that shape instead")
parser.add_argument("--layers", type=int)
parser.add_argument("--batch", type=int, default=1, help="of each device")
parser.add_argument("--length", type=int, default=512)
parser.add_argument("--steps", type=int, default=1000)
options = parser.parse_args()
width, layers = (8192, 80) if options.is_large else (4096, 32)

config = transformers.LlamaConfig(
    vocab_size=128256,
    hidden_size=width,
    intermediate_size=width * 7 // 2,
    num_hidden_layers=options.layers or layers,
    num_attention_heads=width // 128,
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
    tokens = torch.randint(config.vocab_size, (options.batch, options.length)).to("tpu")
    loss = model(tokens, attention_mask=torch.ones_like(tokens), labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 100 == 99:
        print(loss.item())
