"""`torchtpu check` and `torchtpu pilot`: trying a user's script before a TPU is rented.

The commands' own process never runs the script. jobs.py starts workers, whose modules are those of
the package `inside`.
"""

import argparse
import importlib
import json
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

Report = dict[str, Any]

EXIT_ERROR = 2
TRACED_STEPS = 3  # a pilot compares these op by op, and times only those after them


class TrialError(Exception):
    """The script could not be tried. The message says why."""


def say(message: str) -> None:
    print(f"torchtpu: {message}", file=sys.stderr, flush=True)


def _positive(convert: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < (value := convert(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"{text} is not above zero")
        return value

    return number


def _add_shared(command: argparse.ArgumentParser, name: str, steps: int) -> None:
    add = command.add_argument
    add("--steps", type=_positive(int), default=steps, help="stop the script after this many")
    add("--timeout", type=_positive(float), default=600, help="seconds that a run of it may take")
    add("--json", type=Path, metavar="FILE", dest="json_file", help="write the report here")
    add("--html", type=Path, metavar="FILE", dest="html_file", help="write it as a page")
    add("script", metavar="SCRIPT", type=Path, nargs="?" if name == "pilot" else None)
    add("arguments", metavar="ARGS", nargs=argparse.REMAINDER, default=[])
    command.set_defaults(run=_run, name=name)


def add_commands(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    check = commands.add_parser("check", help="will a script run on a TPU, fit, and how fast")
    add = check.add_argument
    add(
        "--target",
        action="append",
        required=True,
        dest="targets",
        metavar="T",
        help="such as v6e-8; several are compared",
    )
    add("--shapes-only", action="store_true", help="run without data, for a model of any size")
    _add_shared(check, "check", steps=8)

    pilot = commands.add_parser("pilot", help="evaluate a migration, to go, no-go or wait")
    add = pilot.add_argument
    add(
        "--criteria",
        type=Path,
        metavar="FILE",
        dest="criteria_file",
        help="by default the pilot.toml beside the script",
    )
    add("--target", help="in place of the criteria's")
    add("--server", metavar="COMMAND", help="start this server, and measure it under load")
    add("--url", help="where that server answers, on this machine")
    add("--request", type=Path, metavar="FILE", help="a JSON body to post to it")
    _add_shared(pilot, "pilot", steps=20)


def _run(name: str, json_file: Path | None, html_file: Path | None, **options: Any) -> int:
    command = importlib.import_module(f"{__name__}.{name}")
    try:
        for file in filter(None, (json_file, html_file)):
            if file.is_dir() or not file.absolute().parent.is_dir():
                raise TrialError(
                    f"cannot write {file}: it needs a file's name in an existing folder"
                )
        report = command.run(**options)
    except (TrialError, RuntimeError, ValueError, OSError) as error:
        say(str(error))
        return EXIT_ERROR
    print("\n".join(command.summary(report)))
    if json_file:
        json_file.write_text(json.dumps(report, indent=2, allow_nan=False) + "\n")
    if html_file:
        html_file.write_text(command.page(report), encoding="utf-8", errors="backslashreplace")
    return int(command.exit_status(report))
