"""Runs Python so that it can write only to the working folder, a temporary one and the caches.

    python confined.py ARGUMENTS

It uses Linux's Landlock. Where the kernel has none, or forbids it, writes are not limited. It is a
guard against accidents: the program can still read any file, and use the network.
"""

import ctypes
import os
import struct
import sys
from collections.abc import Iterable
from pathlib import Path

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_PR_SET_NO_NEW_PRIVS = 38
_libc = ctypes.CDLL(None, use_errno=True)


def landlock_version() -> int:
    return max(0, int(_libc.syscall(_CREATE_RULESET, None, 0, 1)))


def _succeeds(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), "cannot confine the process")
    return result


def _write_only_to(folders: Iterable[Path], version: int) -> None:
    write_file, remove_or_make, refer, truncate = 1 << 1, 0x1FF0, 1 << 13, 1 << 14
    rights = write_file | remove_or_make | refer * (version >= 2) | truncate * (version >= 3)
    ruleset = _succeeds(_libc.syscall(_CREATE_RULESET, struct.pack("=Q", rights), 8, 0))
    for folder in filter(Path.is_dir, folders):
        beneath = struct.pack("=Qi", rights, os.open(folder, os.O_PATH))
        _succeeds(_libc.syscall(_ADD_RULE, ruleset, 1, beneath, 0))
    _succeeds(_libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
    _succeeds(_libc.syscall(_RESTRICT_SELF, ruleset, 0))


if __name__ == "__main__":
    if found := landlock_version():
        caches = (
            os.environ.get(name) for name in ("XDG_CACHE_HOME", "HF_HOME", "TORCH_TPU_CACHE_DIR")
        )
        places = (".", os.environ["TMPDIR"], "/dev", "~/.cache", *filter(None, caches))
        _write_only_to((Path(place).expanduser() for place in places), found)
    os.execv(sys.executable, [sys.executable, "-P", *sys.argv[1:]])
