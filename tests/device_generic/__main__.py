"""Runs PyTorch's device-generic tests for "tpu". FOLDER is test/ in a checkout of PyTorch.

It fails if a test crashes, or fails without being in known_failures.py.
"""

import argparse
import collections
import json
import os
import re
import sys
import zlib
from pathlib import Path

from tests.conformance.pool import WorkerLost, run_tasks

from .known_failures import DO_NOT_APPLY, KNOWN_FAILURES, find_reason
from .running import Outcome, Test, find_tests, run_test

FILES = (
    "test_torch.py",
    "test_indexing.py",
    "test_view_ops.py",
    "test_reductions.py",
    "test_sort_and_select.py",
    "test_shape_ops.py",
    "test_scatter_gather_ops.py",
    "test_type_promotion.py",
    "test_tensor_creation_ops.py",
    "nn/test_dropout.py",
    "nn/test_embedding.py",
    "nn/test_pooling.py",
)
_PASSES = ("passed", "fell back")
_FAILURES = ("failed", "crashed", "timed out")


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m tests.device_generic", description=__doc__)
    add = parser.add_argument
    add("folder", metavar="FOLDER", type=Path)
    add("files", nargs="*", help="paths in FOLDER; by default, whichever of a dozen it has")
    add("-k", "--match", default="", metavar="REGEX", help="only tests with such a name")
    add("--variants", type=int, metavar="N", help="at most N of each test's dtypes and ops")
    add("--workers", type=int, default=1)
    add("--timeout", type=float, default=600, help="seconds for one test")
    add("--save", type=Path, metavar="FILE", help="write each outcome as a line of JSON")
    add("-v", "--verbose", action="store_true", help="show the tracebacks of new failures")
    options = parser.parse_args()
    options.files = options.files or [x for x in FILES if (options.folder / x).is_file()]
    if not options.files:
        parser.error(f"{options.folder} has none of PyTorch's tests, such as {FILES[0]}")
    if missing := [x for x in options.files if not (options.folder / x).is_file()]:
        parser.error(f"{options.folder} has no {missing[0]}")
    return options


def _thin_out(tests: list[Test], most: int) -> list[Test]:
    """The choice looks random, and is the same in each run."""
    variants = collections.defaultdict(list)
    for test in tests:
        variants[test.case, getattr(test.case, test.name).__name__].append(test)
    kept = {
        test
        for group in variants.values()
        for test in sorted(group, key=lambda test: zlib.crc32(test.name.encode()))[:most]
    }
    return [test for test in tests if test in kept]


def _choose_tests(options: argparse.Namespace) -> tuple[list[Test], list[str]]:
    """Also gives the files that do not load."""
    sys.path.append(str(options.folder))
    tests, unloaded = [], []
    for file in options.files:
        try:
            tests += find_tests(options.folder, file)
        except Exception as error:
            print(f"{file} does not load beside this PyTorch: {error!r}")
            unloaded.append(file)
    tests = [test for test in tests if re.search(options.match, test.name)]
    return _thin_out(tests, options.variants) if options.variants else tests, unloaded


def _outcome_of(result: Outcome | WorkerLost) -> Outcome:
    if isinstance(result, Outcome):
        return result
    return Outcome("timed out" if "out of time" in str(result) else "crashed", str(result))


def _cause(outcome: Outcome) -> str:
    errors = re.findall(r"^[\w.]*(?:Error|Exception)\b.*", outcome.detail, re.MULTILINE)
    return (errors[0] if errors else outcome.detail)[:200]


def _list_by_reason(
    title: str, table: dict[str, str], failures: list[Test], outcomes: dict[Test, Outcome]
) -> tuple[int, list[Test]]:
    """Gives how many of the failures the table explains, and the others. None excuses a crash."""
    listed, others = collections.defaultdict(list), []
    for test in failures:
        reason = find_reason(table, test.name)
        if reason and outcomes[test].kind != "crashed":
            listed[reason].append(test.name)
        else:
            others.append(test)
    for reason, names in listed.items():
        print(f"\n{title}: {reason}", *names, sep="\n  ")
    return len(failures) - len(others), others


def _report(outcomes: dict[Test, Outcome], is_verbose: bool) -> int:
    """Gives the number of new failures."""
    failures = [test for test, outcome in outcomes.items() if outcome.kind in _FAILURES]
    inapplicable, rest = _list_by_reason("Does not apply", DO_NOT_APPLY, failures, outcomes)
    known, new = _list_by_reason("Known", KNOWN_FAILURES, rest, outcomes)
    for test in new:
        outcome = outcomes[test]
        cause = outcome.detail if is_verbose else _cause(outcome)
        print(f"\nNew: {test.file} {test.name} {outcome.kind}\n  {cause}")
    print()
    for file in dict.fromkeys(test.file for test in outcomes):
        kinds = collections.Counter(x.kind for test, x in outcomes.items() if test.file == file)
        print(f"{file}: {', '.join(f'{count} {kind}' for kind, count in kinds.most_common())}")
    kinds = collections.Counter(outcome.kind for outcome in outcomes.values())
    passed = sum(kinds[kind] for kind in _PASSES)
    applicable = passed + known + len(new)
    print(
        f"Of {applicable} tests that apply, {passed} pass ({passed / max(applicable, 1):.1%}), "
        f"{kinds['fell back']} of them with the CPU fallback. {known} failures are known, and "
        f"{len(new)} are new. {inapplicable} more fail and do not apply."
    )
    return len(new)


def main() -> int:
    options = _parse_arguments()
    os.environ.setdefault("TORCH_TPU_CACHE_DIR", "off")  # a sweep would flood the user's cache
    tests, unloaded = _choose_tests(options)
    if not tests:
        sys.exit('No test for "tpu" was found.')
    outcomes = {}
    with open(options.save or os.devnull, "w", buffering=1) as saved:
        for test, result in run_tasks(run_test, tests, options.workers, options.timeout):
            outcome = outcomes[test] = _outcome_of(result)
            print(json.dumps({"file": test.file, "name": test.name, **vars(outcome)}), file=saved)
    return 1 if _report(outcomes, options.verbose) or unloaded else 0


if __name__ == "__main__":
    sys.exit(main())
