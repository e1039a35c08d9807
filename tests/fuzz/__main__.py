"""Runs each fuzzer from its seeds: by default briefly, with a fixed random seed."""

import argparse
import concurrent.futures
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.fuzz.seeds import SEEDS

BUILD = Path("build/fuzz")
SHORT_RUN = ["-runs=20000", "-seed=1"]
# A cache entry may be 2 GiB, and a bucket may claim that one is.
LIMITS = ["-max_len=4096", "-timeout=30", "-malloc_limit_mb=2100", "-rss_limit_mb=4096"]


def fuzz(name, seconds):
    is_in_c = Path(__file__).with_name(f"{name}_fuzzer.c").exists()
    command = (
        [BUILD / f"tests/fuzz/{name}_fuzzer"]
        if is_in_c
        else [sys.executable, "-m", "tests.fuzz.in_python", name]
    )
    extent = [f"-max_total_time={seconds}"] if seconds else SHORT_RUN
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(SEEDS[name]):
            Path(corpus, str(number)).write_bytes(seed)
        arguments = [*extent, *LIMITS, f"-artifact_prefix={BUILD}/{name}-", corpus]
        result = subprocess.run(
            [*command, *arguments],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
    done = re.search(r"^Done (.*)", result.stdout, re.MULTILINE)
    is_clean = result.returncode == 0 and done is not None
    print(f"{name}: {done[1] if is_clean else result.stdout[-5000:]}", flush=True)
    return is_clean


def main():
    parser = argparse.ArgumentParser("python -m tests.fuzz", description=__doc__)
    parser.add_argument("--fuzzers", nargs="+", choices=SEEDS, default=list(SEEDS))
    parser.add_argument("--seconds", type=int, help="run each for this long, from a new seed")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    options = parser.parse_args()
    with concurrent.futures.ThreadPoolExecutor(options.jobs) as pool:
        return not all(list(pool.map(lambda name: fuzz(name, options.seconds), options.fuzzers)))


if __name__ == "__main__":
    sys.exit(main())
