"""The workers behind the tools that study one function of a user's file.

python -m torchtpu._agents.subjects TOOL ARGUMENTS_AS_JSON RESULT_FILE
"""

import json
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_tpu import _core, tpu
from torch_tpu._startup import _platform

Report = dict[str, Any]


def _load(file: str, *names: str) -> list[Any]:
    sys.path.insert(0, str(Path(file).resolve().parent))
    defined = runpy.run_path(file)
    if missing := [name for name in names if not callable(defined.get(name))]:
        raise SystemExit(f"{file} defines no function {missing[0]}")
    return [defined[name] for name in names]


def _on_device(values: Any, dtype: torch.dtype | None = None) -> Any:
    return tree_map_only(
        Tensor, lambda x: x.detach().to("tpu", dtype if x.is_floating_point() else None), values
    )


def _figures(programs: Sequence[tpu.Program], target: str) -> Report:
    estimates = [program.estimate(target) for program in programs]
    peak = max((estimate.peak_bytes or 0 for estimate in estimates), default=0)
    return {
        "estimator": "cost model",
        "fits": peak <= _core.describe_target(target).memory_bytes,
        "peak_bytes": peak,
        "estimated_seconds": sum(estimate.least_seconds or 0 for estimate in estimates),
        "is_lower_bound": any(estimate.estimated_seconds is None for estimate in estimates),
    }


def _compilers_verdict(programs: Sequence[tpu.Program], target: str) -> Report:
    """Without libtpu it is unknown whether they compile."""
    if not _platform.find_libtpu():
        return {"compiles": None}
    try:
        seconds = [program.compile_for(target).least_seconds for program in programs]
    except RuntimeError as error:
        is_too_large = isinstance(error, torch.OutOfMemoryError)
        return {"compiles": is_too_large, "fits": False, "failure": str(error)}
    return {
        "compiles": True,
        "compiler_seconds": None if None in seconds else sum(filter(None, seconds)),
    }


def check_kernel(file: str, kernel: str, reference: str, inputs: str, target: str) -> Report:
    _core.describe_target(target)
    ours, theirs, make_inputs = _load(file, kernel, reference, inputs)
    torch.manual_seed(0)
    given = make_inputs()
    given = [given] if isinstance(given, Tensor) else given
    moved = _on_device(given)
    with tpu.full_compiles(), tpu.capture() as programs:
        results = ours(*moved)
    actual, expected = [x.cpu() for x in tree_leaves(results)], tree_leaves(theirs(*given))
    difference = None
    try:
        tolerance = 1e-4 if all(x.element_size() > 2 for x in expected) else 2e-2
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
    except AssertionError as error:
        difference = str(error)
    is_mosaic = any("tpu_custom_call" in program.stablehlo(target) for program in programs)
    found = {"matches": not difference, "difference": difference, "is_mosaic": is_mosaic}
    return (
        found
        | {"target": target}
        | _figures(programs, target)
        | _compilers_verdict(programs, target)
    )


def buckets_for(lengths: Sequence[int], most: int) -> list[int]:
    """Up to `most` multiples of 8 to pad the lengths to, with the fewest padded elements."""
    tops = sorted({-(-length // 8) * 8 for length in lengths})
    covered = {top: sum(length <= top for length in lengths) for top in tops}
    best = {top: (top * covered[top], [top]) for top in tops}
    for _ in range(most - 1):
        best = {
            top: min(
                [
                    best[top],
                    *(
                        (best[low][0] + top * (covered[top] - covered[low]), [*best[low][1], top])
                        for low in tops
                        if low < top
                    ),
                ]
            )
            for top in tops
        }
    return best[tops[-1]][1]


@torch.no_grad()
def tune_inference(
    file: str,
    target: str,
    batches: list[int],
    lengths: list[int],
    dtypes: list[str],
    most_buckets: int,
    most_seconds: float | None,
) -> Report:
    _core.describe_target(target)
    make_model, make_inputs = _load(file, "make_model", "make_inputs")
    tpu.init()
    _core.check("tt_drop_data")
    _core.set_bounding("off")  # each size is priced exactly
    buckets = buckets_for(lengths, most_buckets) if lengths else [None]
    trials = []
    for name in dtypes:
        model = make_model().eval().to(getattr(torch, name)).to("tpu")
        for batch in batches:
            given = _on_device(make_inputs(batch, buckets[-1]), getattr(torch, name))
            with tpu.full_compiles(), tpu.capture() as programs:
                result = model(*([given] if isinstance(given, Tensor) else given))
            del result
            found = _figures(programs, target)
            rate = found["estimated_seconds"] and batch / found["estimated_seconds"]
            trials.append(
                {"dtype": name, "batch": batch, "estimated_examples_per_second": rate} | found
            )
    timed = (x for x in trials if x["estimated_seconds"] and x["fits"])
    allowed = [x for x in timed if not most_seconds or x["estimated_seconds"] <= most_seconds]
    padded = sum(min(x for x in buckets if x and x >= length) for length in lengths)
    return {
        "target": target,
        "best": max(allowed, key=lambda x: x["estimated_examples_per_second"], default=None),
        "trials": trials,
        "buckets": buckets if lengths else [],
        "padding_share": 1 - sum(lengths) / padded if lengths else 0,
        "note": ("Estimates at the longest bucket. Check bfloat16's accuracy with pilot."),
    }


if __name__ == "__main__":
    tool, arguments, result_file = sys.argv[1:]
    function: Any = {"check_kernel": check_kernel, "tune_inference": tune_inference}[tool]
    Path(result_file).write_text(json.dumps(function(**json.loads(arguments))))
