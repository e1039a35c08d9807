"""vLLM's own load generator against vLLM on the device, and on its stock CPU back end. Both run
where there is no network but a loopback of their own."""

import contextlib
import json
import os
import subprocess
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
    "--temperature=0 --num-warmups=1"
)
REPORT = "--percentile-metrics=ttft,e2el --metric-percentiles=95 --save-result"
BACK_ENDS = {
    "torchtpu": {"TORCH_TPU_PLATFORM": os.environ.get("TORCH_TPU_PLATFORM", "auto")},
    "stock CPU": {
        "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_CPU_KVCACHE_SPACE": "1",
        "VLLM_CPU_NUM_OF_RESERVED_CPU": "0",
    },
}


@contextlib.contextmanager
def serving(model: str, variables: dict[str, str], log: Path) -> Iterator[None]:
    command = [*VLLM, "serve", model, *SERVER.split(), *sys.argv[2:]]
    with jobs.started(command, log, variables) as server:
        while server.poll() is None:
            with (
                contextlib.suppress(OSError),
                urllib.request.urlopen("http://127.0.0.1:8000/health"),
            ):
                break
            time.sleep(1)
        else:
            raise SystemExit(log.read_text())
        yield


def measure(model: str, concurrency: int, result: Path) -> Any:
    sizes = [f"--max-concurrency={concurrency}", f"--num-prompts={max(4, 2 * concurrency)}"]
    command = [*VLLM, "bench", "serve", f"--model={model}", *LOAD.split(), *REPORT.split(), *sizes]
    subprocess.run([*command, f"--result-filename={result}"], check=True, stdout=subprocess.DEVNULL)
    return json.loads(result.read_text())


def compare(model: str, folder: Path) -> None:
    print("| back end | at once | tokens a second | median first token, ms | p95 latency, ms |")
    for name, variables in BACK_ENDS.items():
        start = time.monotonic()
        with serving(model, variables, folder / "log"):
            print(f"{name} started in {time.monotonic() - start:.0f} s", flush=True)
            for concurrency in (1, 16):
                found = measure(model, concurrency, folder / "result.json")
                figures = (
                    found[key] for key in ("output_throughput", "median_ttft_ms", "p95_e2el_ms")
                )
                print(f"| {name} | {concurrency} |", *(f"{x:.0f} |" for x in figures), flush=True)


def main() -> None:
    if sys.argv[1:2] == ["--inside"]:
        with tempfile.TemporaryDirectory() as folder:
            return compare(os.environ["BENCH_MODEL"], Path(folder))
    model = huggingface_hub.snapshot_download(
        MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"]
    )
    command = [*LOOPBACK_ONLY, sys.executable, "-m", "bench.serve", "--inside", *sys.argv[1:]]
    os.execvpe(command[0], command, os.environ | QUIET | {"BENCH_MODEL": str(model)})


if __name__ == "__main__":
    main()
