"""Runs any number of random programs: python -m tests.random_programs --count 10000."""

import argparse
import os

from tests.quick_compiles import use_quick_compiles

from . import check, rounding, sized

os.environ.setdefault("TORCH_TPU_CACHE_DIR", "off")  # a sweep would flood the user's cache
os.environ.setdefault("TORCH_TPU_FALLBACK", "error")

parser = argparse.ArgumentParser("python -m tests.random_programs")
parser.add_argument("--count", type=int, default=1000)
parser.add_argument("--first", type=int, default=0, help="the seed of the first program")
parser.add_argument("--modes", default="fused,strict,debug", help="default: %(default)s")
parser.add_argument("--optimize", action="store_true", help="compile with XLA's usual flags")
parser.add_argument(
    "--sized", action="store_true", help="programs whose sizes vary from run to run"
)
parser.add_argument(
    "--rounding",
    action="store_true",
    help="programs that one rounding decides, in Fused and Strict, with XLA's usual flags",
)
options = parser.parse_args()
if options.optimize or options.rounding:
    os.environ.setdefault("TORCH_TPU_DISABLE", "quick_compiles")
else:
    use_quick_compiles()

if options.sized:
    os.environ.setdefault("TORCH_TPU_BOUNDS", "eager")

seeds = range(options.first, options.first + options.count)
if options.rounding:
    options.modes = "fused,strict"
    reports = rounding.find_faults(seeds)
else:
    reports = (sized if options.sized else check).find_faults(seeds, options.modes.split(","))

fault_count = 0
for report in reports:
    fault_count += 1
    print(report, end="\n\n", flush=True)
print(f"{options.count} programs in {options.modes}: {fault_count} faults")
raise SystemExit(fault_count > 0)
