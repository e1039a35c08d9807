"""`torchtpu cache` and `torchtpu precompile`.

They import torch_tpu only when they run, since `torchtpu info` must start where that fails.
"""

import argparse
import functools
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path


def add_commands(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    cache = commands.add_parser("cache", help="show or clear the disk cache of compiled programs")
    actions = cache.add_subparsers(title="actions", metavar="ACTION", required=True)
    for name, action, summary in (
        ("show", _show, "say where it is and what it holds"),
        ("clear", _clear, "remove its entries, and no other file"),
    ):
        actions.add_parser(name, help=summary).set_defaults(run=functools.partial(_run, action))

    precompile = commands.add_parser("precompile", help="run a script to fill the disk cache")
    precompile.add_argument("script", metavar="SCRIPT", type=Path)
    precompile.add_argument("arguments", metavar="ARGS", nargs=argparse.REMAINDER, default=[])
    precompile.set_defaults(run=functools.partial(_run, _precompile))


def _run(action: Callable[..., int], **arguments: object) -> int:
    try:
        return action(**arguments)
    except (RuntimeError, ValueError, OSError, ImportError) as error:
        print(f"torchtpu: {error}", file=sys.stderr)
        return 1


def _show() -> int:
    from torch_tpu import _disk_cache

    print(_disk_cache.describe())
    return 0


def _folder() -> Path:
    from torch_tpu import _disk_cache

    if folder := _disk_cache.folder():
        return folder
    raise RuntimeError("the disk cache is off. Unset TORCH_TPU_CACHE_DIR, or name a folder in it")


def _clear() -> int:
    from torch_tpu import _core, _disk_cache

    folder, usage = _folder(), _core.CacheUsage(0, 0, True)
    if folder.exists():
        with _disk_cache.opened(folder) as cache:
            usage = _core.cache_usage(cache)
            _core.check("tt_cache_clear", cache)
    print(f"Removed {_disk_cache.contents(usage)} from {folder}")
    if url := _disk_cache.bucket():
        print(f"The bucket {url} was left as it is.")
    return 0


def _precompile(script: Path, arguments: list[str]) -> int:
    from torch_tpu import _core, _disk_cache, _settings

    if not script.exists():
        raise RuntimeError(f"there is no script {script}")
    if _disk_cache.bucket():
        _disk_cache.check_bucket()
    folder = _folder()
    with _disk_cache.opened(folder) as cache:
        before = _core.cache_usage(cache)
        if not before.is_writable:
            raise RuntimeError(f"cannot write to the cache folder {folder}")
        _settings.say(f"running {script}; each program that is not in the cache gets a line")
        status = _run_logging_compiles([script, *arguments], _settings.log_topics())
        after = _core.cache_usage(cache)
    _settings.say(
        f"the cache went from {before.entries} to {_disk_cache.contents(after)}: {folder}"
    )
    if status:
        _settings.say(f"{script} ended with status {status}, so its later programs are missing")
    return status


def _run_logging_compiles(command: list[Path | str], topics: set[str]) -> int:
    """Gives the exit status as a shell would."""
    environment = os.environ | {"TORCH_TPU_LOG": ",".join(topics | {"compiles"})}
    try:
        status = subprocess.run([sys.executable, *command], env=environment).returncode
    except KeyboardInterrupt:
        return 130
    return status if status >= 0 else 128 - status
