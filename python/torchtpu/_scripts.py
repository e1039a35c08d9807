"""Runs a user's script in this process, as `python` would."""

import argparse
import runpy
import sys
import traceback
from pathlib import Path


def check_exists(script: Path) -> None:
    if not script.exists():
        raise RuntimeError(f"there is no script {script}")


def execute(script: Path, arguments: list[str]) -> None:
    check_exists(script)
    sys.argv = [str(script), *arguments]
    sys.path[0] = str(script.resolve().parent)
    runpy.run_path(str(script), run_name="__main__")


def run(script: Path, arguments: list[str]) -> int:
    """Gives the exit status."""
    check_exists(script)
    try:
        execute(script, arguments)
    except SystemExit as end:
        if end.code is None or isinstance(end.code, int):
            return end.code or 0
        print(end.code, file=sys.stderr)
        return 1
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_next and frames.tb_frame.f_code.co_filename != str(script):
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        sys.last_value = error  # as Python does, so that the exit waits for no other rank
        return 1
    return 0


def add_command(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    command = commands.add_parser("run", help='run a script written for CUDA on the "tpu" device')
    command.add_argument("script", metavar="SCRIPT", type=Path)
    command.add_argument("arguments", metavar="ARGS", nargs=argparse.REMAINDER, default=[])
    command.set_defaults(run=_run_for_cuda)


def _run_for_cuda(script: Path, arguments: list[str]) -> int:
    check_exists(script)
    from torchtpu import _cuda

    _cuda.redirect()
    return run(script, arguments)
