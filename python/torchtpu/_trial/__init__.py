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

FORMAT = 1  # of both commands' reports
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


def _add_shared(command: argparse.ArgumentParser, name: str, steps: int | None) -> None:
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
        help="a slice such as v6e-8, or a chip such as v6e to rank its sizes; several are compared",
    )
    add("--shapes-only", action="store_true", help="run without data, for a model of any size")
    add(
        "--price",
        action="append",
        dest="prices",
        metavar="[CHIP=]P",
        help="what one chip costs for an hour",
    )
    add(
        "--no-compiler",
        action="store_false",
        dest="may_compile",
        help="do not ask libtpu for a second opinion",
    )
    _add_shared(check, "check", steps=None)

    show = commands.add_parser("show", help="show a saved report of check or pilot")
    show.add_argument(
        "--html", type=Path, metavar="FILE", dest="html_file", help="write it as a page"
    )
    show.add_argument("file", metavar="REPORT", type=Path, help="a file that --json wrote")
    show.set_defaults(run=_show)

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


def _require_writable(*files: Path | None) -> None:
    for file in filter(None, files):
        if file.is_dir() or not file.absolute().parent.is_dir():
            raise TrialError(f"cannot write {file}: it needs a file's name in an existing folder")


def _present(name: str, report: Report, html_file: Path | None) -> int:
    command = importlib.import_module(f"{__name__}.{name}")
    print("\n".join(command.summary(report)))
    if html_file:
        html_file.write_text(command.page(report), encoding="utf-8", errors="backslashreplace")
    return int(command.exit_status(report))


def _run(name: str, json_file: Path | None, html_file: Path | None, **options: Any) -> int:
    try:
        _require_writable(json_file, html_file)
        report = importlib.import_module(f"{__name__}.{name}").run(**options)
    except (TrialError, RuntimeError, ValueError, OSError) as error:
        say(str(error))
        return EXIT_ERROR
    if json_file:
        json_file.write_text(json.dumps(report, indent=2, allow_nan=False) + "\n")
    return _present(name, report, html_file)


def _show(file: Path, html_file: Path | None) -> int:
    try:
        _require_writable(html_file)
        report = json.loads(file.read_bytes())
        if report["format"] != FORMAT:
            raise TrialError(
                f"{file} has format {report['format']}, and this release reads {FORMAT}"
            )
        return _present("pilot" if "verdict" in report else "check", report, html_file)
    except (TrialError, OSError) as error:
        say(str(error))
    except (ValueError, LookupError, TypeError) as error:
        say(f"{file} is not a report of check or pilot: {type(error).__name__}: {error}")
    return EXIT_ERROR
