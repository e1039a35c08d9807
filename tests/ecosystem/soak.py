"""Sends a vLLM server mixed, refused and cancelled requests, and prints its memory each minute.
Fails if the memory grows or anything compiles."""

import argparse
import random
import sys
import tempfile
import time
from pathlib import Path

import openai
import psutil
from huggingface_hub import snapshot_download

from tests.ecosystem.answers import at_once
from tests.ecosystem.conftest import NAME
from tests.ecosystem.test_vllm import serving, statistics

WAYS = [
    {},
    {"temperature": 0.7, "seed": 1},
    {"temperature": 1, "top_k": 5, "n": 2},
    {"logprobs": 2},
    {"prompt_logprobs": 1},
    {"presence_penalty": 1},
    {"structured_outputs": {"choice": ["yes", "no"]}},
]
MOST_GROWTH = 1.02  # of the processes' memory after the second minute, by when the pools are full


def ask_until(server, deadline, draw):
    count = 0
    while time.monotonic() < deadline:
        length = draw.choice([draw.randint(1, 20), draw.randint(1, 270)])  # some are too long
        prompt = [draw.randrange(9, 9000) for _ in range(length)]
        try:
            if draw.random() < 0.3:
                with server.create(prompt, 30, stream=True, ignore_eos=True) as cancelled:
                    next(cancelled)
            else:
                server.complete(prompt, draw.randint(1, 12), **draw.choice(WAYS))
        except openai.BadRequestError:
            assert length > 256 - 30
        count += 1
    return count


def soak_a_minute(server, minute):
    deadline = time.monotonic() + 60
    draws = [random.Random(16 * minute + client) for client in range(16)]
    count = sum(at_once(lambda draw: ask_until(server, deadline, draw), draws))
    server.complete("A", 2)
    counts = statistics(server)
    held = sum(each.memory_info().rss for each in psutil.Process().children(recursive=True))
    print(f"{minute:6} {count:8} {counts['bytes']:12} {held >> 20:11} {counts['compiles']:8}")
    return counts["bytes"], held, counts["compiles"]


def main():
    parser = argparse.ArgumentParser("python -m tests.ecosystem.soak", description=__doc__)
    parser.add_argument("--minutes", type=int, choices=range(3, 1441), default=10, metavar="N")
    minutes = parser.parse_args().minutes
    path = snapshot_download(NAME, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    with tempfile.TemporaryDirectory() as folder, serving(Path(folder), path) as server:
        at_first = statistics(server)["compiles"]
        print("minute requests device bytes process MiB compiles")
        on_device, held, compiles = zip(
            *(soak_a_minute(server, 1 + minute) for minute in range(minutes)), strict=True
        )
    is_flat = len(set(on_device)) == 1 and held[-1] < MOST_GROWTH * held[1]
    return 0 if is_flat and compiles[-1] == at_first else "The server grew or compiled."


if __name__ == "__main__":
    sys.exit(main())
