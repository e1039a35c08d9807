"""Small mixtures of 32 experts, 2 of them active, and their training."""

import torch
import transformers

EXPERTS, CHOSEN, WIDTH, VOCABULARY = 32, 2, 16, 64


def make_model(family, layers=1, **others):
    sizes = {
        "num_hidden_layers": layers,
        "hidden_size": WIDTH,
        "intermediate_size": 24,
        "moe_intermediate_size": 24,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "head_dim": 4,
        "vocab_size": VOCABULARY,
        "num_local_experts": EXPERTS,
        "num_experts": EXPERTS,
        "num_experts_per_tok": CHOSEN,
        "initializer_range": 0.3,  # so that no two experts' scores are within rounding
        "pad_token_id": None,
        "eos_token_id": 0,
    }
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **sizes | others)
    return transformers.AutoModelForCausalLM.from_config(config)


def batch_for(step, rows=4, length=9):
    """Each step has its own routing. In the fourth, nearly all experts get no token."""
    generator = torch.Generator().manual_seed(step)
    return torch.randint(1 if step == 3 else VOCABULARY, (rows, length), generator=generator)


def train(model, losses_of, steps=6):
    """Gives each step's loss as a tensor, once the step is whole."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    for step in range(steps):
        loss = losses_of(step)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.detach()
