"""Compares every transformers architecture that builds from a small config, and the smallest model
of each of timm's families, with the CPU: forward, backward and a short generate."""

import argparse
import collections
import importlib.metadata
import json
import os
import re
import resource
import signal
import sys
import textwrap
import time
import warnings
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves

from tests import quick_compiles
from tests.ecosystem import small_models, vision

TOLERANCE = 2e-3  # of a tensor's norm, and for gradients of all of theirs together
MAX_SECONDS, MAX_BYTES = 300, 12 << 30
NEW_TOKENS = 3


def floats_of(output):
    leaves = tree_leaves(dict(output) if isinstance(output, dict) else output)
    return [x for x in leaves if isinstance(x, torch.Tensor) and x.is_floating_point()][:4]


def both_passes(model, inputs):
    torch.manual_seed(0)
    outputs = floats_of(model(**inputs))
    weights = [x for x in model.parameters() if x.requires_grad]
    first = next(x for x in outputs if x.requires_grad)
    upstream = torch.randn(first.shape, generator=torch.Generator().manual_seed(0))
    gradients = torch.autograd.grad(first, weights, upstream.to(first), allow_unused=True)
    return [x.detach().cpu() for x in outputs], [x.cpu() for x in gradients if x is not None]


def generate(model, inputs):
    given = {name: x for name, x in inputs.items() if name != "decoder_input_ids"}
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    if model.config.is_encoder_decoder:
        given["decoder_start_token_id"] = 0
    return model.generate(**given, **lengths, do_sample=False, num_beams=1).tolist()


def distance(ours, theirs):
    if [x.shape for x in ours] != [x.shape for x in theirs]:
        return float("inf")
    a, b = (
        torch.cat([x.to_dense().flatten().double().nan_to_num(7, 8, 9) for x in each])
        for each in (ours, theirs)
    )
    return ((a - b).norm() / (b.norm() + 1e-12)).item()


def compare(model, inputs, expected, tokens):
    """Gives the cause of a failure, or nothing."""
    model, inputs = model.to("tpu"), {k: x.to("tpu") for k, x in inputs.items()}
    outputs, gradients = both_passes(model, inputs)
    for index, pair in enumerate(zip(outputs, expected[0], strict=True)):
        if (off := distance([pair[0]], [pair[1]])) > TOLERANCE:
            return f"output {index} differs by {off:.1e}"
    if (off := distance(gradients, expected[1])) > TOLERANCE:
        return f"the gradients differ by {off:.1e}"
    if tokens and generate(model, inputs) != tokens:
        return "generate gives other tokens"
    return ""


class Ties(torch.overrides.TorchFunctionMode):
    """Notes whether topk chose among equal values, in an order that PyTorch leaves open."""

    are_seen = False

    def __torch_function__(self, function, _types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function.__name__ == "topk":
            dim = (kwargs or {}).get("dim", args[2] if len(args) > 2 else -1)
            self.are_seen |= bool((result.values.diff(dim=dim) == 0).any())
        return result


def explain(model, inputs):
    with Ties() as ties:
        model.cpu()(**inputs)
    words = ""
    if ties.are_seen:
        with torch.no_grad():
            for weight in model.parameters():
                weight += torch.randn_like(weight) / 20
        cause = compare(model, inputs, both_passes(model, inputs), None)
        words = f"; topk meets ties, and with noise in its weights {cause or 'it passes'}"
        if not cause:
            return words
    return (
        f"{words}; noise of 1e-6 in its weights moves the CPU's own by {unrest(model, inputs):.1e}"
    )


def unrest(model, inputs):
    """How far a few roundings can move the CPU's outputs or gradients, as past a ReLU's corner."""
    before = both_passes(model.cpu(), inputs)
    with torch.no_grad():
        for weight in model.parameters():
            weight *= 1 + 1e-6 * torch.randn_like(weight)
    outputs, gradients = both_passes(model, inputs)
    pairs = [([x], [y]) for x, y in zip(outputs, before[0], strict=True)]
    return max(distance(*pair) for pair in [*pairs, (gradients, before[1])])


def draws_numbers(model, inputs):
    """Only the CPU is asked, so that a fault of the device cannot excuse a model."""
    before = torch.get_rng_state()
    model(**inputs)
    return not torch.equal(before, torch.get_rng_state())


def try_one(library, name, tell):
    source = small_models if library == "transformers" else vision
    for head, model, inputs in source.candidates(name):
        try:
            expected = both_passes(model, inputs)
        except Exception:
            continue
        if draws_numbers(model, inputs):
            tell(cause="it draws random numbers in evaluation")
            return
        try:
            tokens = generate(model, inputs) if head in ("causal", "seq2seq") else None
        except Exception:
            tokens = None
        tell(runs_on_cpu=True, generates=bool(tokens))
        try:
            quick_compiles.use_quick_compiles()
            cause = compare(model, inputs, expected, tokens)
            if "differ" in cause:
                cause += explain(model, inputs)
        except Exception as error:
            cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0][:300]}"
        tell(cause=cause)
        return


def in_a_child(library, name):
    """A fork of a process that has imported everything, and has not opened the device."""
    reading, writing = os.pipe()
    start = time.monotonic()
    if not (child := os.fork()):
        try:
            signal.alarm(MAX_SECONDS)
            resource.setrlimit(resource.RLIMIT_DATA, (MAX_BYTES, MAX_BYTES))
            try_one(library, name, lambda **x: os.write(writing, f"{json.dumps(x)}\n".encode()))
        finally:
            os._exit(0)
    os.close(writing)
    result = {"library": library, "name": name, "runs_on_cpu": False}
    with os.fdopen(reading) as lines:
        for line in lines:
            result |= json.loads(line)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    ending = f"over {MAX_SECONDS} s" if status == -signal.SIGALRM else f"it ended with {status}"
    return {"cause": ending} | result | {"seconds": round(time.monotonic() - start, 1)}


def listing(results):
    def wrapped(names):
        return textwrap.fill(", ".join(names) + ".", 100, break_on_hyphens=False)

    for library in ("transformers", "timm"):
        own = sorted((x for x in results if x["library"] == library), key=lambda x: x["name"])
        tried = [x for x in own if x["runs_on_cpu"]]
        passed = [x["name"] + "*" * x["generates"] for x in tried if not x["cause"]]
        yield f"## {library} {importlib.metadata.version(library)}\n"
        yield f"{len(passed)} of the {len(tried)} that run on the CPU give its results:\n"
        yield wrapped(name.replace("*", "\\*") for name in passed) + "\n"
        if failed := [x for x in tried if x["cause"]]:
            yield "| Fails | Cause |\n|---|---|"
            yield from (f"| {x['name']} | {x['cause'].replace('|', '/')} |" for x in failed)
            yield ""
        yield "Not compared, for want of a small model that runs on the CPU and draws no numbers:\n"
        yield wrapped(x["name"] for x in own if not x["runs_on_cpu"]) + "\n"


def write_page(path, results):
    head = re.split(r"^## transformers", path.read_text(), flags=re.MULTILINE)[0]
    path.write_text(head + "\n".join(listing(results)))


def main():
    parser = argparse.ArgumentParser("python -m tests.ecosystem.sweep", description=__doc__)
    parser.add_argument("names", nargs="*", help="by default all that the results lack")
    parser.add_argument("--results", type=Path, default=Path("build/architectures.jsonl"))
    parser.add_argument("--part", default="1/1", help="such as 2/3, for one of three processes")
    parser.add_argument("--write-page", type=Path, metavar="FILE")
    options = parser.parse_args()
    os.environ |= {
        "TORCH_TPU_FALLBACK": "error",
        "TORCH_TPU_PLATFORM": "cpu",
        "HF_HUB_OFFLINE": "1",
    }
    os.environ["TORCH_TPU_CACHE_DIR"] = "off"
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # a fork has none of OpenMP's threads
    vision.timm()
    small_models.warm_up()
    options.results.touch()

    def saved():
        lines = map(json.loads, options.results.read_text().splitlines())
        return {(x["library"], x["name"]): x for x in lines}

    everything = [("transformers", x) for x in small_models.architectures()]
    everything += [("timm", x) for x in vision.families()]
    part, parts = map(int, options.part.split("/"))
    for key in everything[part - 1 :: parts]:
        if key[1] in options.names or not (options.names or key in saved()):
            print(line := json.dumps(in_a_child(*key)), flush=True)
            with options.results.open("a") as file:
                print(line, file=file)
    results = list(saved().values())
    if options.write_page:
        write_page(options.write_page, results)
    counts = collections.Counter(not x["cause"] for x in results if x["runs_on_cpu"])
    print(f"{counts[True]} pass, and {counts[False]} fail.")
    return counts[False] > 0.02 * counts.total()


if __name__ == "__main__":
    sys.exit(main())
