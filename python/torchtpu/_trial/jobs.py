"""Runs a script in workers, under a time limit."""

import contextlib
import dataclasses
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torchtpu._trial import Report, TrialError, say

_SHOWN_LINES = 20
_POLL_SECONDS = 0.05


class ScriptError(TrialError):
    """The script itself failed."""


@dataclasses.dataclass(frozen=True)
class Script:
    path: Path
    arguments: Sequence[str]
    steps: int
    timeout: float
    may_stop_early: bool = False  # once a large step has settled

    def __post_init__(self) -> None:
        if not self.path.is_file():
            raise TrialError(f"there is no script {self.path}")

    def needs_a_launcher(self) -> bool:
        """Whether it may read torchrun's variables without asking if they are set."""
        names = rb"init_process_group|init_device_mesh|RANK\b|WORLD_SIZE"
        return bool(re.search(names, self.path.read_bytes()))


def launcher_variables(rank: int, size: int, port: int = 0) -> dict[str, str]:
    return {
        **dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
        "WORLD_SIZE": str(size),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": "lo",
    }


@contextlib.contextmanager
def started(
    command: Sequence[str], log: Path, variables: Mapping[str, str]
) -> Iterator["subprocess.Popen[bytes]"]:
    """Ends the process afterwards, with all that it has started."""
    with log.open("wb") as output:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=os.environ | dict(variables),
            start_new_session=True,
        )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def last_output(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - 8192))
        lines = file.read().decode(errors="replace").splitlines()[-_SHOWN_LINES:]
    return "".join(f"\n  {line}" for line in lines)


class _Worker:
    """It appends lines of JSON to a file: progress, that the script is over, and a result."""

    def __init__(self, script: Script, folder: Path, process: "subprocess.Popen[bytes]") -> None:
        self._script, self._folder, self._process = script, folder, process
        self._deadline: float | None = time.monotonic() + script.timeout
        self._lines_read = self._steps = 0
        self.result: Report | None = None

    def poll(self) -> None:
        status = self._process.poll()
        lines = (self._folder / "messages").read_text().split("\n")[self._lines_read : -1]
        self._lines_read += len(lines)
        for message in map(json.loads, lines):
            self._take(**message)
        if self.result is not None:
            return
        name, log = self._script.path, self._folder / "output"
        if status is not None:
            cause = signal.strsignal(-status) if status < 0 else f"status {status}"
            hint = " (out of memory? --shapes-only needs little)" * (status == -signal.SIGKILL)
            raise ScriptError(f"{name} ended abruptly: {cause}{hint}{last_output(log)}")
        if self._deadline and time.monotonic() > self._deadline:
            self._process.send_signal(signal.SIGUSR1)  # it prints its stack
            time.sleep(10 * _POLL_SECONDS)
            raise TrialError(
                f"{name} did not end within the timeout of {self._script.timeout:g} s, and made "
                f"{self._steps} of {self._script.steps} steps. --timeout allows more."
                f"{last_output(log)}"
            )

    def _take(self, kind: str, content: Any) -> None:
        if kind == "progress":
            say(content)
        elif kind == "step":
            self._steps = content
        elif kind == "over":
            self._deadline = None  # what follows is the estimators' time
        elif kind == "result":
            self.result = content
        else:
            raise (ScriptError if kind == "crash" else TrialError)(content)


def run_ranks(
    script: Script, task: str, variables: Sequence[Mapping[str, str]], **settings: Any
) -> list[Report]:
    """Starts a worker for each set of variables. `task` names a module of `inside`."""
    with tempfile.TemporaryDirectory(prefix="torchtpu-") as root, contextlib.ExitStack() as stack:
        workers = []
        for rank, own in enumerate(variables):
            (folder := Path(root, str(rank))).mkdir()
            (folder / "messages").touch()
            job = {"script": str(script.path), "arguments": script.arguments, "steps": script.steps}
            job["may_stop_early"] = script.may_stop_early
            (folder / "job").write_text(json.dumps(job | {"task": task, "settings": settings}))
            command = [sys.executable, "-P", "-m", f"{__package__}.inside", str(folder)]
            own = {"TORCH_TPU_FALLBACK": "warn", "PYTHONUNBUFFERED": "1", **own}
            process = stack.enter_context(started(command, folder / "output", own))
            workers.append(_Worker(script, folder, process))
        while waiting := [worker for worker in workers if worker.result is None]:
            time.sleep(_POLL_SECONDS)
            for worker in waiting:
                worker.poll()
        return [worker.result or {} for worker in workers]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])
