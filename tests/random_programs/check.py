"""Runs random programs on the device and on the CPU, and compares all that they leave."""

import itertools
import warnings

import torch

from .generate import PRELUDE, generate, new_scope, tensors_of

_PROGRAMS_PER_BATCH = 25


def find_faults(seeds, modes):
    """Yields a report for each program that goes wrong, which is a script that shows the fault."""
    for start in range(0, len(seeds), _PROGRAMS_PER_BATCH):
        with warnings.catch_warnings(action="ignore"):
            programs = {seed: generate(seed) for seed in seeds[start:][:_PROGRAMS_PER_BATCH]}
            expected = dict(zip(programs, _run_together(programs.values(), "cpu"), strict=True))
            for mode in modes:
                with torch.tpu.set_eager_mode(mode):
                    faults = _check_batch(programs, expected)
                yield from (_report(seed, programs[seed], mode, faults[seed]) for seed in faults)


def _check_batch(programs, expected):
    try:
        found = _run_together(programs.values(), "tpu")
    except Exception as error:
        fault = f"{type(error).__name__}: {error}"
        alone = [
            _check_batch({seed: programs[seed]}, expected) for seed in programs if len(programs) > 1
        ]
        faults = {seed: text for each in alone for seed, text in each.items()}
        return faults or {min(programs): fault}
    differences = zip(programs, map(_difference, found, map(expected.get, programs)), strict=True)
    return {seed: difference for seed, difference in differences if difference}


def _run_together(programs, device):
    """Each program stops before its reads until all have, so that in Fused they share a compile."""
    scopes = [new_scope(device) for _ in programs]
    runs = [_run_in_stages(lines, scope) for lines, scope in zip(programs, scopes, strict=True)]
    for _ in itertools.zip_longest(*runs):
        pass
    return [_observe(scope) for scope in scopes]


def _run_in_stages(lines, scope):
    for line in lines:
        if line.startswith("read("):
            yield
        exec(line, scope)
        if line.startswith("read("):
            yield


def _observe(scope):
    seen = {f"reads[{index}]": (None, value) for index, value in enumerate(scope["reads"])}
    for name, tensor in tensors_of(scope).items():
        strides = [
            step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1
        ]
        geometry = (strides, tensor.storage_offset()) if tensor.numel() else None
        seen[name] = geometry, tensor.cpu()
    return seen


def _difference(found, expected):
    for name, (geometry, value) in expected.items():
        our_geometry, ours = found[name]
        if our_geometry != geometry:
            return f"{name} has strides and offset {our_geometry}, not {geometry}"
        is_alike = ours.dtype == value.dtype and ours.shape == value.shape
        if not is_alike or not ((ours == value) | (ours.isnan() & value.isnan())).all():
            return f"{name} is {ours.dtype} {ours.tolist()}, not {value.dtype} {value.tolist()}"
    return None


def _report(seed, lines, mode, fault):
    heading = [f"# Seed {seed}: {' '.join(fault.split())}", PRELUDE]
    return "\n".join([*heading, 'device = "tpu"', f'torch.tpu.set_eager_mode("{mode}")', *lines])
