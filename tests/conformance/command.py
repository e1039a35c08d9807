"""The command line of `python -m tests.conformance`."""

import argparse
import collections
import functools
import gc
import importlib
import pathlib
import re
import time
import warnings

import torch

from tests.quick_compiles import use_quick_compiles
from torch_tpu._startup import _platform

from . import manual, results
from .compare import describe_error
from .execute import Settings, run_subject
from .pool import WorkerLost, run_tasks
from .subject import CHECKS, QUICK_CHECKS, dtype_name

_DATABASES = ("ops", "modules", "optimizers")
_DTYPES = (
    *("float32", "bfloat16", "int64", "bool", "float64", "float16", "complex64", "complex128"),
    *("int32", "int16", "int8", "uint8", "uint16", "uint32", "uint64"),
    *("float8_e4m3fn", "float8_e5m2"),
)


# What --whole runs: databases, dtypes, checks, and the most samples of an entry. Pooling has over
# a thousand samples, and libtpu or Dynamo take about a second over each program.
_PASSES = (
    (("ops",), ("float32",), QUICK_CHECKS, None),
    (("ops",), ("bfloat16", "int64", "bool"), QUICK_CHECKS, 480),
    (("modules", "optimizers"), ("float32",), QUICK_CHECKS, 96),
    (("ops",), ("float32", "bfloat16", "int64"), ("tpu",), 1),
    (("ops",), ("float32",), ("compile",), 1),
)


def _names_from(choices):
    def parse(text):
        names = choices if text == "all" else text.split(",")
        if unknown := set(names) - set(choices):
            raise argparse.ArgumentTypeError(f"{unknown} not among all, {', '.join(choices)}")
        return tuple(name for name in choices if name in names)

    return parse


def _parse_arguments(argv):
    parser = argparse.ArgumentParser(
        "python -m tests.conformance",
        description="Compares the device with the CPU on PyTorch's own samples.",
    )
    add = parser.add_argument
    add("entries", nargs="*", help="names, with their variants, or regular expressions for names")

    def add_list(short, name, choices, default):
        text = f"all, or a comma list of {', '.join(choices)} (default: {','.join(default)})"
        add(short, name, type=_names_from(choices), default=default, metavar="LIST", help=text)

    add_list("-b", "--databases", _DATABASES, ("ops",))
    add_list("-d", "--dtypes", _DTYPES, ("float32",))
    add_list("-c", "--checks", CHECKS, QUICK_CHECKS)
    add("--whole", action="store_true", help="the manual's sweep, in place of -b, -d, -c and -n")
    add("-n", "--samples", type=int, help="pick this many samples of each entry at random")
    add("-i", "--index", type=int, action="append", default=[], help="pick the sample #INDEX")
    add("--seed", type=int, default=0, help="of the samples' values, and of the picking")
    add("--part", default="1/1", metavar="K/N", help="take every Nth entry, from the Kth")
    add("-j", "--workers", type=int, default=1)
    add("--timeout", type=float, default=900, help="seconds for one entry in one dtype")
    add("--stop-after", type=float, metavar="SECONDS", help="end early, to be resumed")
    add("--save", type=pathlib.Path, metavar="FILE", help="add the outcomes to this file")
    add("--resume", action="store_true", help="leave out what that file already holds")
    add("--report", type=pathlib.Path, nargs="+", metavar="FILE", help="only sum up saved files")
    add("--write-table", type=pathlib.Path, metavar="FILE", help="write the manual's op table")
    add("--list", action="store_true", help="only print the entries' names")
    add("--optimize", action="store_true", help="compile with XLA's usual flags, which is slower")
    add("--device", default="tpu", help="cpu tests the harness itself")
    add("-v", "--verbose", action="store_true", help="show more faults, and the known ones")
    options = parser.parse_args(argv)
    if options.resume and not options.save:
        parser.error("--resume needs --save")
    asked = options.databases, options.dtypes, options.checks, options.samples
    options.passes = _PASSES if options.whole else (asked,)
    if options.whole:
        options.databases = _DATABASES
        if not _platform.find_libtpu():
            print("Leaving out the tpu check: libtpu is not installed.")
            options.passes = [each for each in _PASSES if "tpu" not in each[2]]
    return options


def _is_named(subject, pattern):
    variant_of = subject.name.rpartition(".")[0]
    is_variant = pattern == variant_of and pattern not in ("nn", "linalg", "special", "masked")
    short_name = subject.name.removeprefix("nn.functional.").removeprefix("nn.")
    return is_variant or any(re.fullmatch(pattern, name) for name in (subject.name, short_name))


def _choose_subjects(options):
    chosen = [
        (database, subject)
        for database in options.databases
        for subject in importlib.import_module(f".{database}", __package__).subjects()
        if not options.entries or any(_is_named(subject, each) for each in options.entries)
    ]
    for pattern in options.entries:
        if not any(_is_named(subject, pattern) for _, subject in chosen):
            print(f"No entry is named {pattern}; see --list.")
    part, parts = map(int, options.part.split("/"))
    return chosen[part - 1 :: parts]


def _make_tasks(options, subjects, done):
    indices = tuple(options.index)
    return [
        (subject, dtype, Settings(database, checks, options.device, samples, indices, options.seed))
        for databases, dtypes, checks, samples in options.passes
        for dtype in (getattr(torch, name) for name in dtypes)
        for database, subject in subjects
        if database in databases
        and dtype in subject.dtypes
        and any((database, subject.name, dtype_name(dtype), check) not in done for check in checks)
    ]


def _lost(task, error):
    subject, dtype, settings = task
    key = settings.database, subject.name, dtype_name(dtype)
    outcomes = [results.Outcome(*key, check) for check in settings.checks]
    outcomes[0].add(describe_error(error))
    return outcomes


def _run_task(options, task):
    try:
        if options.device == "tpu" and not options.optimize:
            use_quick_compiles()
        return run_subject(*task)
    except Exception as error:
        return _lost(task, error)


def _print_lines(lines):
    for line in lines:
        print(line, flush=True)


def _sweep(options, subjects):
    """Returns the outcomes, and whether all tasks have run."""
    resumes = options.resume and options.save.exists()
    done = results.load([options.save]) if resumes else {}
    tasks = _make_tasks(options, subjects, done)
    started, left = time.monotonic(), len(tasks)
    run = functools.partial(_run_task, options)
    for task, found in run_tasks(run, tasks, options.workers, options.timeout):
        outcomes = _lost(task, found) if isinstance(found, WorkerLost) else found
        _print_lines(results.news(outcomes, options.verbose))
        if options.save:
            results.append(options.save, outcomes)
        done.update((outcome.key, outcome) for outcome in outcomes)
        left -= 1
        if left and options.stop_after and time.monotonic() - started > options.stop_after:
            print(f"Stopped with {left} of {len(tasks)} left; go on with --resume.")
            break
    return list(done.values()), left == 0


def _report(options):
    outcomes = list(results.load(options.report).values())
    by_task = collections.defaultdict(list)
    for outcome in outcomes:
        by_task[outcome.key[:3]].append(outcome)
    for group in by_task.values():
        _print_lines(results.news(group, options.verbose))
    return outcomes


def _prepare_process():
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    gc.freeze()
    gc.enable()


def main(argv=None):
    """Returns 0 if all is as expected, 1 if not, and 3 if it stopped early with all well so far."""
    options = _parse_arguments(argv)
    if options.report:
        outcomes, is_complete = _report(options), True
    else:
        subjects = _choose_subjects(options)
        if options.list:
            print(*(subject.name for _, subject in subjects))
            return 0
        _prepare_process()
        outcomes, is_complete = _sweep(options, subjects)
    if options.report or not options.entries:
        _print_lines(results.summary(outcomes))
    print(results.totals(outcomes))
    if options.write_table and is_complete:
        manual.write_op_table(options.write_table, outcomes)
    if not outcomes or any(each.is_new_failure or each.is_new_pass for each in outcomes):
        return 1
    return 0 if is_complete else 3
