"""Runs one part, and appends a line of JSON to a file before and after each of its checks."""

import json
import sys

from torchtpu._selftest import Finding, kernels, ops, runtime, speed

_CHECKS = {
    "ops": ops.checks,
    "runtime": runtime.checks,
    "restart": runtime.checks_after_a_restart,
    "kernels": kernels.checks,
    "speed": speed.checks,
}


def main(part: str, skipped: str, path: str) -> None:
    checks = list(_CHECKS[part]().items())[int(skipped) :]
    with open(path, "a", buffering=1) as results:
        for done, (name, check) in enumerate(checks, 1):
            print(json.dumps({"starting": name, "left": len(checks) - done}), file=results)
            try:
                finding: Finding = check() or {}
            except Exception as error:
                finding = {"failure": f"{type(error).__name__}: {error}"[:2000]}
            print(json.dumps({"name": name, **finding}), file=results)


if __name__ == "__main__":
    main(*sys.argv[1:])
