"""Runs each group of libraries' tests in an environment of its own, which it first installs.

Each environment lies over this one, and so shares its PyTorch and its build.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from torchtpu._launcher import engines, environments

ROOT = Path(__file__).parents[2]
VISION = f"--no-deps timm==1.0.32 {engines.TORCHVISION}"
TRITON = f"--no-deps {engines.TRITON}"

# Each has a recipe for environments.install, and then its test files.
GROUPS = {
    "models": (
        ["diffusers==0.43.0 sentence-transformers==6.3.0 pillow", VISION],
        ["test_pretrained.py"],
    ),
    "trainers": (["lightning==2.6.6 ray[train]==2.61.0"], ["test_lightning.py", "test_ray.py"]),
    "pytorch": (
        [
            "torchtitan==0.3.0 fbgemm-gpu-cpu==1.8.0 tensordict torchmetrics==1.0.3 "
            "pyre-extensions",
            f"{TRITON} torchrec==1.9.2",
        ],
        ["test_torchtitan.py", "test_titan_experts.py", "test_torchrec.py"],
    ),
    "serving": (
        [*engines.ENGINES["vllm"].recipe, "lm-eval[api]==0.4.13 peft transformers<5.15"],
        [
            *(f"test_vllm{part}.py" for part in ("", "_cache", "_generation", "_pooling", "_images")),
            "test_served_layers.py",
            "test_packed_products.py",
        ],
    ),
    "sglang": (engines.ENGINES["sglang"].recipe, ["test_sglang.py", "test_served_layers.py"]),
    "deployment": (["kubernetes-validate==1.37.0"], ["test_llm_d.py", "test_fresh_server.py"]),
    "litert": (["litert-torch==0.10.0"], ["test_litert.py"]),
    "quantised": (["torchao==0.18.0 bitsandbytes==0.51.0"], ["test_quantised.py"]),
    "graphs": (["torch_geometric==2.8.1"], ["test_graphs.py"]),
}


def main():
    parser = argparse.ArgumentParser("python -m tests.ecosystem", description=__doc__)
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=GROUPS)
    parser.add_argument("--install-only", action="store_true")
    options, for_pytest = parser.parse_known_args()
    os.environ.setdefault("TORCH_TPU_PLATFORM", "auto")  # the servers never name the device
    failed = []
    for group in options.groups:
        python = environments.install(ROOT / "build" / "ecosystem" / group, GROUPS[group][0], print)
        files = [Path(__file__).with_name(name) for name in GROUPS[group][1]]
        pytest = [python, "-m", "pytest", "--disable-plugin-autoload", "-m", ""]
        command = [*pytest, *files, *for_pytest]
        if not options.install_only and subprocess.run(command, cwd=ROOT).returncode:
            failed.append(group)
    return f"These groups failed: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
