"""Runs one child process at a time, within a stage's time."""

import contextlib
import os
import shlex
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from bench.accelerator import ROOT

_GRACE_SECONDS = 3
_QUOTED_LINES, _QUOTED_CHARACTERS = 15, 2000
_SHARES = 4


class Runner:
    def __init__(self, log: Path, seconds: float) -> None:
        self._log = log
        self.variables: dict[str, str] = {}
        self.allow(seconds)

    def allow(self, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds

    def seconds_left(self) -> float:
        return max(self._deadline - time.monotonic(), 0)

    def run(
        self,
        command: Sequence[str | Path],
        variables: Mapping[str, str] | None = None,
        jobs_after: int = 0,
    ) -> str:
        """Returns why it failed, with the end of its output, or "" if it did not.

        It gets several shares of the time that is left, and each later job one. So a slow compile
        can finish, and a hang leaves time for the rest.
        """
        seconds = self.seconds_left() * _SHARES / (_SHARES + jobs_after)
        if not seconds:
            return "the stage had no time left for it"
        with self._log.open("ab", buffering=0) as log:
            log.write(f"\n$ {shlex.join(map(str, command))}\n".encode())
            start = log.tell()
            try:
                process = subprocess.Popen(
                    command,
                    cwd=ROOT,
                    env=os.environ | self.variables | dict(variables or {}),
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            except OSError as error:
                return f"it did not start: {error}"
        try:
            failure = _describe(process.wait(seconds))
        except subprocess.TimeoutExpired:
            failure = f"it did not end within {seconds:.0f} seconds"
        finally:
            _end(process)
        return failure and f"{failure}\n{self._output_since(start)}".rstrip()

    def _output_since(self, start: int) -> str:
        with self._log.open("rb") as log:
            log.seek(max(start, self._log.stat().st_size - _QUOTED_CHARACTERS))
            return "\n".join(log.read().decode(errors="replace").splitlines()[-_QUOTED_LINES:])


def _describe(status: int) -> str:
    if status >= 0:
        return f"it ended with status {status}" if status else ""
    hint = " (out of host memory?)" if status == -signal.SIGKILL else ""
    return f"it ended in a signal: {signal.strsignal(-status)}{hint}"


def _end(process: "subprocess.Popen[bytes]") -> None:
    """Interrupted, Python prints where it was, and the self-test ends its own workers."""
    with contextlib.suppress(ProcessLookupError):
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE_SECONDS)
        os.killpg(process.pid, signal.SIGKILL)
    # A process that is stuck in a driver outlives even that.
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_GRACE_SECONDS)
