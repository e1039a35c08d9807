"""Fine-tunes a quantised SmolLM2 with LoRA, by transformers, peft and bitsandbytes or torchao."""

import argparse
import json

import bitsandbytes
import peft
import torch
import transformers
from torchao import quantization

TEXT = (
    "A lighthouse keeper climbs the stairs at dusk, trims the wick and winds the clockwork. "
    "All night the beam sweeps the water, and ships that he will never meet steer by it. "
    "At dawn he writes the weather in his log, polishes the lens, and goes down to sleep."
)
SCHEMES = {
    "nf4": lambda dtype: transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
    ),
    "int8": lambda _: transformers.BitsAndBytesConfig(load_in_8bit=True),
    "torchao-int8": lambda _: transformers.TorchAoConfig(quantization.Int8WeightOnlyConfig()),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", default="tpu")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--scheme", choices=SCHEMES, default="nf4")
parser.add_argument("--dtype", choices=("bfloat16", "float32"), default="bfloat16")
parser.add_argument("--steps", type=int, default=6)
options = parser.parse_args()
dtype = getattr(torch, options.dtype)

model = transformers.AutoModelForCausalLM.from_pretrained(
    options.model,
    quantization_config=SCHEMES[options.scheme](dtype),
    dtype=dtype,
    device_map=options.device,
)
torch.manual_seed(0)
model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"]))
model.train()
optimizer = bitsandbytes.optim.AdamW8bit([x for x in model.parameters() if x.requires_grad], 1e-3)
tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
tokens = tokenizer(TEXT, return_tensors="pt").input_ids.to(options.device)

losses = []
for _ in range(options.steps):
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
print(json.dumps({"losses": losses, "device": loss.device.type}))
