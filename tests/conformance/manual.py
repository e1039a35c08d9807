"""Writes the manual's page of ops, from the dispatcher's tables and a sweep's outcomes."""

import collections
import textwrap

import torch

from torch_tpu._ops import _decompositions

from . import results
from .known_failures import KNOWN_FAILURES
from .tolerances import LOOSER

# From best to worst. An op is listed under the worst that one of its overloads gets.
_TIERS = {
    "Rule": "A rule in C lowers the op, or it only changes a tensor's geometry.",
    "Composite": "PyTorch's own C++ kernel computes the op from others.",
    "Decomposition": "PyTorch's Python decomposition is traced once for each signature.",
    "Fallback": "The op runs on the CPU, which is counted and warned of.",
}

_INTRODUCTION = """\
# Ops

`make conformance` writes this page; [conformance.md](conformance.md) gives the method. The figures
are for PyTorch {version} on XLA's CPU plugin. The `tpu` check compiles for v6e-1 and runs nothing.

## Conformance

An entry passes a check only if all of its cases do. `samples` says whether each entry ran all of
its samples, or in how many a seeded choice ran.
"""

_TIERS_INTRODUCTION = """
## How each op runs

A name stands for every overload, and for the in-place and `out=` forms. Ops that PyTorch takes
apart before they reach a device, such as `linear` and `matmul`, are not listed. A rule may pass
unusual arguments on to a lower tier."""


def _tier(qualified_name):
    """None for an op that never reaches the device, or that has no kernel for dense CPU tensors."""

    def has_kernel(key):
        return torch._C._dispatch_has_kernel_for_dispatch_key(qualified_name, key)

    name, _, overload = qualified_name.partition(".")
    if has_kernel("PrivateUse1"):
        return "Rule"
    if has_kernel("CompositeImplicitAutograd"):
        return None
    if has_kernel("CompositeExplicitAutogradNonFunctional"):
        return "Composite"
    if has_kernel("CompositeExplicitAutograd"):
        # Most out= forms of this kind are generated, also for ops of other devices.
        return None if overload.endswith("out") else "Composite"
    if not has_kernel("CPU"):
        return None
    return "Decomposition" if _decompositions.find(name, overload) else "Fallback"


def _ops_by_tier():
    tiers = collections.defaultdict(set)
    for qualified_name in torch._C._dispatch_get_all_op_names():
        if qualified_name.startswith("aten::") and (tier := _tier(qualified_name)):
            name = qualified_name.removeprefix("aten::").partition(".")[0]
            tiers[name if name.endswith("__") else name.removesuffix("_")].add(tier)
    ops = collections.defaultdict(list)
    for name in sorted(tiers):
        ops[max(tiers[name], key=list(_TIERS).index)].append(name)
    return ops


def _table(title, headings, rows):
    lines = (f"| {' | '.join(cells)} |" for cells in (headings, ["---"] * len(headings), *rows))
    return [f"\n### {title}\n", *lines] if rows else []


def _looser_rows():
    return [
        (f"`{row.entries}`".replace("|", "`, `"), f"{row.rtol:g}", f"{row.atol:g}", row.reason)
        for row in LOOSER
    ]


def _summary(path, outcomes):
    """A sweep with no `tpu` check keeps those rows of the page, and says so."""
    headings, rule, *rows = results.summary(outcomes)
    earlier = path.read_text().splitlines() if path.exists() else []
    kept = [line for line in earlier if line.split(" | ")[2:3] == ["tpu"] and line.endswith("%) |")]
    if not kept or any(each.check == "tpu" for each in outcomes):
        return [headings, rule, *rows]
    note = "\nThe `tpu` rows are from an earlier sweep than the others, which ran without libtpu."
    return [headings, rule, *sorted(rows + kept), note]


def write_op_table(path, outcomes):
    known = [(each.entries, each.dtypes, each.checks, each.cause) for each in KNOWN_FAILURES]
    lines = [
        _INTRODUCTION.format(version=torch.__version__.partition("+")[0]),
        *_summary(path, outcomes),
        *_table("Known failures", ("entries", "dtypes", "checks", "cause"), known),
        *_table("Looser tolerances", ("entries", "rtol", "atol", "reason"), _looser_rows()),
        _TIERS_INTRODUCTION,
    ]
    ops = _ops_by_tier()
    for tier, meaning in _TIERS.items():
        names = textwrap.fill(" ".join(ops[tier]), 100)
        lines.append(f"\n### {tier} ({len(ops[tier])})\n\n{meaning}\n\n```\n{names}\n```")
    path.write_text("\n".join(lines) + "\n")
