"""timm, and the smallest model of each of its families."""

import importlib

import torch

MAX_WEIGHTS = 60_000_000
SMALL_WORDS = (
    "test",
    "atto",
    "femto",
    "pico",
    "nano",
    "micro",
    "xx",
    "xs",
    "tiny",
    "small",
    "18",
    "0",
)


def timm():
    return importlib.import_module("timm")  # only one environment has it


def families():
    return timm().list_modules()


def _weights(name):
    try:
        with torch.device("meta"):
            return sum(x.numel() for x in timm().create_model(name).parameters())
    except Exception:
        return MAX_WEIGHTS


def candidates(family):
    def promise(name):
        return next((i for i, word in enumerate(SMALL_WORDS) if word in name), len(SMALL_WORDS))

    sizes = {x: _weights(x) for x in sorted(timm().list_models(module=family), key=promise)[:4]}
    name = min(sizes, key=sizes.get)
    if sizes[name] <= MAX_WEIGHTS:
        torch.manual_seed(0)
        model = timm().create_model(name).eval()
        for size in ((3, 96, 96), model.pretrained_cfg["input_size"]):
            yield "base", model, {"x": torch.randn(2, *size)}
