"""vLLM's own load generator against vLLM on the device, and on its stock CPU back end. Both run
where there is no network but a loopback of their own."""

import argparse
import contextlib
import io
import json
import os
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub

from bench.isolation import LOOPBACK_ONLY, QUIET
from torchtpu._trial import jobs

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VLLM = [sys.executable, "-m", "vllm.entrypoints.cli.main"]
SERVER = (
    "--host=127.0.0.1 --max-model-len=512 --max-num-seqs=16 --max-num-batched-tokens=256 "
    "--no-enable-prefix-caching"
)
LOAD = (
    "--dataset-name=random --random-input-len=32 --random-output-len=64 --ignore-eos "
    "--temperature=0 --num-warmups=1 --disable-tqdm"
)
BACK_ENDS = {
    "torchtpu": {"TORCH_TPU_PLATFORM": os.environ.get("TORCH_TPU_PLATFORM", "auto")},
    "stock CPU": {
        "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_CPU_KVCACHE_SPACE": "1",
        "VLLM_CPU_NUM_OF_RESERVED_CPU": "0",
    },
}
CACHES = ("TORCH_TPU_CACHE_DIR", "VLLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR")
COLUMNS = (
    "tokens a second, 1 request",
    "16 requests",
    "first token in ms, 1 request",
    "16 requests",
    "cold start, s",
    "warm start, s",
)


def has_answered() -> bool:
    body = json.dumps({"prompt": "Hello", "max_tokens": 2}).encode()
    request = urllib.request.Request(
        "http://127.0.0.1:8000/v1/completions", body, {"Content-Type": "application/json"}
    )
    with contextlib.suppress(OSError), urllib.request.urlopen(request):
        return True
    return False


@contextlib.contextmanager
def serving(words: list[str], variables: dict[str, str], log: Path) -> Iterator[float]:
    """Gives the seconds until the first answer."""
    start = time.monotonic()
    with jobs.started([*VLLM, "serve", *words], log, variables) as server:
        while not has_answered():
            if server.poll() is not None:
                raise SystemExit(log.read_text())
            time.sleep(0.2)
        yield time.monotonic() - start


def put_load(model: str, concurrency: int) -> Any:
    from vllm.benchmarks import serve
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    serve.add_cli_args(parser := FlexibleArgumentParser())
    count = max(4, 2 * concurrency)
    sizes = f"--max-concurrency={concurrency}", f"--num-prompts={count}"
    with contextlib.redirect_stdout(io.StringIO()) as report:
        found = serve.main(parser.parse_args([f"--model={model}", *LOAD.split(), *sizes]))
    if found["completed"] != count:
        raise SystemExit(report.getvalue())
    return found


def measure(model: str, words: list[str], variables: dict[str, str]) -> list[float]:
    """A figure for each of COLUMNS. The first start finds all compilers' caches empty."""
    words = [model, *SERVER.split(), *words]
    with tempfile.TemporaryDirectory() as folder:
        variables = variables | {name: f"{folder}/{name}" for name in CACHES}
        with serving(words, variables, Path(folder, "log")) as cold:
            loads = [put_load(model, concurrency) for concurrency in (1, 16)]
        with serving(words, variables, Path(folder, "log")) as warm:
            keys = "output_throughput", "median_ttft_ms"
            return [*(load[key] for key in keys for load in loads), cold, warm]


def show(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def compare(model: str, dtypes: list[str], words: list[str]) -> None:
    show("dtype", "back end", *COLUMNS)
    for dtype in dtypes:
        rows = []
        for name, variables in BACK_ENDS.items():
            rows.append(measure(model, [f"--dtype={dtype}", *words], variables))
            show(dtype, name, *(f"{x:.1f}" for x in rows[-1]))
        show(dtype, "ratio", *(f"{ours / stock:.2f}" for ours, stock in zip(*rows, strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m bench.serve",
        description=__doc__,
        epilog="Other options go to both servers.",
        allow_abbrev=False,
    )
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16", "float32"])
    parser.add_argument("--inside", metavar="MODEL", help=argparse.SUPPRESS)
    options, words = parser.parse_known_args()
    if options.inside:
        return compare(options.inside, options.dtypes, words)
    model = huggingface_hub.snapshot_download(
        MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"]
    )
    command = [*LOOPBACK_ONLY, sys.executable, "-m", "bench.serve", f"--inside={model}"]
    os.execvpe(command[0], command + sys.argv[1:], os.environ | QUIET | {"VLLM_LOGGING_LEVEL": "WARNING"})


if __name__ == "__main__":
    main()
