"""Writes each program to a file, for TORCH_TPU_DUMP. See core/engine/observe/dump.c."""

import hashlib
from pathlib import Path

from torch_tpu._reports import _location
from torch_tpu._startup import _settings


class Dump:
    def __init__(self, folder: Path) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ValueError(f"TORCH_TPU_DUMP must name a folder: {error}") from None
        self._folder = folder
        self._written: set[str] = set()
        self._has_failed = False

    def write(self, message: str) -> None:
        """Takes the comments on a program, a blank line, and its text."""
        digest = hashlib.sha256(message.partition("\n\n")[2].encode()).hexdigest()[:12]
        if digest in self._written or self._has_failed:
            return
        self._written.add(digest)
        rank = _settings.read("RANK")
        prefix = f"rank{rank}-" if rank.isdecimal() else ""
        path = self._folder / f"{prefix}{len(self._written):04}-{digest}.mlir"
        line = " ".join(_location.user_location().splitlines())
        try:
            path.write_text(f"// line: {line}\n{message}", "utf-8", "backslashreplace")
        except OSError as error:  # a full disk must not end the job that is being looked into
            self._has_failed = True
            _settings.say(f"no more programs are written to TORCH_TPU_DUMP: {error}")
