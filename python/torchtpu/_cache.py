"""`torchtpu cache` and `torchtpu precompile`.

They import torch_tpu only when they run, since `torchtpu info` must start where that fails.
"""

import argparse
from pathlib import Path

from torchtpu import _precompile


def add_commands(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    cache = commands.add_parser("cache", help="show or clear the disk cache of compiled programs")
    actions = cache.add_subparsers(title="actions", metavar="ACTION", required=True)
    for name, action, summary in (
        ("show", _show, "say where it is and what it holds"),
        ("clear", _clear, "remove its entries, and no other file"),
    ):
        actions.add_parser(name, help=summary).set_defaults(run=action)

    precompile = commands.add_parser(
        "precompile", help="fill the disk cache with a script's programs, or with stock kernels"
    )
    precompile.add_argument("--target", help="compile for a TPU that is not here, such as v6e-1")
    precompile.add_argument("script", metavar="SCRIPT", type=Path, nargs="?")
    precompile.add_argument("arguments", metavar="ARGS", nargs=argparse.REMAINDER, default=[])
    precompile.set_defaults(run=_precompile.run)


def _show() -> int:
    from torch_tpu._cache import _disk_cache

    print(_disk_cache.describe())
    return 0


def _clear() -> int:
    from torch_tpu import _core
    from torch_tpu._cache import _disk_cache

    folder, usage = _disk_cache.required_folder(), _core.CacheUsage(0, 0, True)
    if folder.exists():
        with _disk_cache.opened(folder) as cache:
            usage = _core.cache_usage(cache)
            _core.check("tt_cache_clear", cache)
    print(f"Removed {_disk_cache.contents(usage)} from {folder}")
    if url := _disk_cache.bucket():
        print(f"The bucket {url} was left as it is.")
    return 0
