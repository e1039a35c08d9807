"""A worker. Its argument is the folder that jobs.py has made for it."""

import ctypes
import faulthandler
import importlib
import json
import signal
import sys
from pathlib import Path

from torchtpu._trial import TrialError
from torchtpu._trial.inside import Crash, Job

_PR_SET_PDEATHSIG = 1


def main(folder: Path) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # in case the command is killed
    faulthandler.register(signal.SIGUSR1, all_threads=False)
    sys.path.insert(0, "")  # a place for the script's folder
    described = json.loads((folder / "job").read_text())
    task = importlib.import_module(f"{__package__}.{described.pop('task')}")
    settings = described.pop("settings")
    job = Job(folder, **described)
    try:
        job.tell("result", task.run(job, **settings))
    except Crash as crash:
        job.tell("crash", str(crash))
    except TrialError as error:
        job.tell("error", str(error))
    while True:  # it kills all ranks together, once all have answered
        signal.pause()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
