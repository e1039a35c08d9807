"""The processor time and memory of a first training step with no cache, as a model deepens."""

import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

from bench.jobs.programs import decoder

WIDTH, WORDS = 128, 256
Built = tuple[nn.Module, Callable[[Tensor], Tensor]]


def llama(layers: int) -> Built:
    import transformers

    sizes = {"vocab_size": WORDS, "hidden_size": WIDTH, "intermediate_size": 2 * WIDTH}
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(
            "llama", num_hidden_layers=layers, num_attention_heads=4, **sizes
        )
    )
    return model, lambda words: model(words).logits


def alternating(layers: int) -> Built:
    model = decoder(layers, WIDTH, WORDS, window=8)
    return model, model


def translator(layers: int) -> Built:
    table = nn.Embedding(WORDS, WIDTH)
    body = nn.Transformer(WIDTH, 4, layers // 2, layers // 2, 2 * WIDTH, batch_first=True)
    return nn.ModuleList([table, body]), lambda words: body(table(words), table(words))


def plain_loop(layers: int) -> Built:
    weights = nn.ParameterList(torch.randn(WIDTH, WIDTH) / WIDTH for _ in range(2 * layers))

    def forward(words: Tensor) -> Tensor:
        x = words.float().repeat(1, WIDTH // words.shape[1])
        for i in range(layers):
            x = x + (x @ weights[2 * i]).tanh() @ weights[2 * i + 1]
        return x

    return weights, forward


MODELS = {each.__name__: each for each in (llama, alternating, translator, plain_loop)}


def first_step(name: str, layers: str, device: str) -> str:
    model, forward = MODELS[name](int(layers))
    optimizer = torch.optim.AdamW(model.to(device).parameters())
    words = torch.randint(WORDS, (2, 32)).to(device)
    start = time.process_time()
    forward(words).square().mean().backward()
    optimizer.step()
    next(reversed(list(model.parameters()))).cpu()
    mebibytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    return f"{time.process_time() - start:.1f} s, {mebibytes} MiB"


def main() -> None:
    cases = [(name, layers, "tpu") for name in MODELS for layers in ("4", "48")]
    for case in [*cases, ("llama", "64", "tpu"), ("llama", "64", "cpu")]:
        print(*case, end=": ", flush=True)
        variables = os.environ | {"TORCH_TPU_CACHE_DIR": "off", "TORCH_TPU_FALLBACK": "error"}
        subprocess.run([sys.executable, "-m", "bench.layers", *case], env=variables, check=True)


if __name__ == "__main__":
    print(first_step(*sys.argv[1:])) if sys.argv[1:] else main()
