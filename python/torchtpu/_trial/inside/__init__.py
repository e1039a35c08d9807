"""What runs in a worker, beside the user's script. A task is a module with a function `run`."""

import dataclasses
import json
import random
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

import torch

from torch_tpu._reports import _location
from torchtpu import _scripts
from torchtpu._trial import TrialError


class Enough(BaseException):
    """Stops the script, past its own handlers."""


class Crash(Exception):
    """The script's failure, as its user should read it."""


@dataclasses.dataclass
class Job:
    folder: Path
    script: str
    arguments: Sequence[str]
    steps: int
    may_stop_early: bool

    def tell(self, kind: str, content: object = None) -> None:
        with (self.folder / "messages").open("a") as file:
            file.write(json.dumps({"kind": kind, "content": content}) + "\n")

    def run_script(self) -> None:
        """Seeded, so that the runs of a script that sets no seed can be compared."""
        random.seed(0)
        torch.manual_seed(0)
        if numpy := sys.modules.get("numpy"):
            numpy.random.seed(0)
        try:
            _scripts.execute(Path(self.script).absolute(), list(self.arguments))
        except Enough:
            pass
        except SystemExit as end:
            if end.code:
                raise Crash(f"{self.script} exited with {end.code!r}") from None
        except Exception as error:
            raise Crash(f"{self.script} crashed:\n{_describe(error)}") from None
        self.tell("over")

    def require_device(self, was_used: bool) -> None:
        if not was_used:
            raise TrialError(
                f'{self.script} never used the device. Move its model and data to "tpu" or "cuda".'
            )


def _describe(error: Exception) -> str:
    frames = [
        x for x in traceback.extract_tb(error.__traceback__) if _location.is_users(x.filename)
    ]
    return "".join(
        [*traceback.format_list(frames), *traceback.format_exception_only(error)]
    ).rstrip()
