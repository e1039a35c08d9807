"""Prints the launch variables for a shell: export $(python -m torch.tpu.distributed)."""

import argparse

from torch_tpu._startup import _launch

parser = argparse.ArgumentParser("python -m torch.tpu.distributed", description=__doc__)
parser.add_argument("--nnodes", type=int)
parser.add_argument("--nproc-per-node", "--nproc_per_node", type=int)
arguments = parser.parse_args()
try:
    for name, value in _launch.job_variables(arguments.nnodes, arguments.nproc_per_node).items():
        print(f"{name}={value}")
except (RuntimeError, ValueError) as error:
    parser.exit(1, f"{error}\n")
