"""Tokens a second from transformers' generate on SmolLM2: with its growing cache on the CPU and on
the device, and compiled with a static cache."""

import statistics
import time
from typing import Any

import torch

from bench import models

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, TOKENS, ROUNDS = 140, 40, 3  # so the growing cache stays within one bound
WAYS: dict[str, tuple[str, dict[str, Any]]] = {
    "the CPU": ("cpu", {}),
    "growing cache": ("tpu", {}),
    "static cache, compiled": ("tpu", {"cache_implementation": "static"}),
}


def rate(model: Any, options: dict[str, Any]) -> float:
    """Leaves out the prompt's pass."""
    times: list[float] = []

    def note_time(ids: torch.Tensor, _scores: object, **_others: object) -> torch.Tensor:
        times.append(time.perf_counter())
        return ids.new_zeros(len(ids), dtype=torch.bool)

    prompt = torch.arange(300, 300 + PROMPT)[None].to(model.device)
    lengths = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS}
    model.generate(prompt, do_sample=False, stopping_criteria=[note_time], **lengths, **options)
    return (len(times) - 3) / (times[-1] - times[2])


def main() -> None:
    load = models.transformers().AutoModelForCausalLM.from_pretrained
    ways = [(load(MODEL, dtype=torch.float32).to(place), more) for place, more in WAYS.values()]
    rounds = [[rate(*way) for way in ways] for _ in range(1 + ROUNDS)][1:]
    for name, rates in zip(WAYS, zip(*rounds, strict=True), strict=True):
        print(f"{name:<24}{statistics.median(rates):6.1f} tokens a second")


if __name__ == "__main__":
    main()
