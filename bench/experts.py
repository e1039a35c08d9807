"""A Mixtral's processor time beside that of PyTorch's CPU, as more of its experts are active."""

import argparse
import contextlib
import statistics
import time
from collections.abc import Callable

import torch
import transformers

from torch_tpu import _core, tpu

WIDTH, VOCABULARY, WARM_STEPS, ROUNDS = 256, 1000, 3, 5
# Experts, and how many of them each token takes.
MIXTURES = [(2, 2), (32, 1), (32, 2), (32, 4), (32, 8)]


def make_step(device: str, experts: int, active: int, tokens: int) -> Callable[[], float]:
    """One token is decoded, and more are trained on. The step gives a number to compare."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        "mixtral",
        num_hidden_layers=2,
        hidden_size=WIDTH,
        intermediate_size=2 * WIDTH,
        num_attention_heads=4,
        num_key_value_heads=2,
        vocab_size=VOCABULARY,
        num_local_experts=experts,
        num_experts_per_tok=active,
    )
    model = transformers.AutoModelForCausalLM.from_config(config).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    generator = torch.Generator().manual_seed(0)

    def step() -> float:
        shape = (max(tokens // 128, 1), min(tokens, 128))
        ids = torch.randint(VOCABULARY, shape, generator=generator).to(device)
        if tokens == 1:
            with torch.no_grad():
                return float(model(ids).logits.max())
        loss = model(ids, labels=ids, output_router_logits=True).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return float(loss.detach())

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=2048, help="of a step. 1 means inference")
    parser.add_argument("--earned", action="store_true", help="start with the fastest programs")
    options = parser.parse_args()
    _core.set_bounding("off")  # or the models would be taken for one whose sizes vary
    print(f"{'experts':>8}{'active':>8}{'CPU, ms':>10}{'ours, ms':>10}{'lead':>7}{'compiles':>10}")
    for experts, active in MIXTURES:
        steps = [make_step(device, experts, active, options.tokens) for device in ("cpu", "tpu")]
        times: list[list[float]] = [[], []]
        with tpu.full_compiles() if options.earned else contextlib.nullcontext():
            for index in range(WARM_STEPS + ROUNDS):
                if index == WARM_STEPS:
                    tpu.reset_stats()
                results = []
                for step, own in zip(steps, times, strict=True):
                    start = time.process_time()
                    results.append(step())
                    tpu.synchronize()
                    own.append(1e3 * (time.process_time() - start))
                torch.testing.assert_close(results[1], results[0], rtol=1e-3, atol=0)
        theirs, ours = (statistics.median(own[WARM_STEPS:]) for own in times)
        later = tpu.stats()["compiles"] + tpu.stats()["disk_hits"]
        print(f"{experts:8}{active:8}{theirs:10.1f}{ours:10.1f}{theirs / ours:7.2f}{later:10}")


if __name__ == "__main__":
    main()
