"""`torchtpu precompile`. It imports torch_tpu only when it runs."""

import concurrent.futures
import functools
import os
import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from torchtpu import _scripts

if TYPE_CHECKING:
    from torch_tpu.tpu.programs import Program

_MAX_WORKERS = 8


def run(script: Path | None, arguments: list[str], target: str | None) -> int:
    from torch_tpu import _core
    from torch_tpu._cache import _disk_cache
    from torch_tpu._startup import _settings

    if script:
        _scripts.check_exists(script)
    folder = _disk_cache.required_folder()
    if _disk_cache.bucket():
        _disk_cache.check_bucket()
    with _disk_cache.opened(folder) as cache:
        before = _core.cache_usage(cache)
        if not before.is_writable:
            raise RuntimeError(f"cannot write to the cache folder {folder}")
        if target is not None:
            status = _compile_for(target, script, arguments)
        else:
            status = _run_logging_compiles(script, arguments) if script else _build_stock()
        after = _core.cache_usage(cache)
    _settings.say(
        f"the cache went from {before.entries} to {_disk_cache.contents(after)}: {folder}"
    )
    if status:
        _settings.say(f"{script or 'a worker'} ended with status {status}, so programs are missing")
    elif not script:
        _settings.say("Strict and Debug use these kernels under TORCH_TPU_BOUNDS=stock")
    return status


def _workers() -> int:
    return min(len(os.sched_getaffinity(0)), _MAX_WORKERS)


def _show_progress(done: int, total: int, what: str) -> None:
    from torch_tpu._startup import _settings

    if done == total or done * 10 // total > (done - 1) * 10 // total:
        _settings.say(f"{done} of {total} {what}")


def _run_logging_compiles(script: Path, arguments: list[str]) -> int:
    """Gives the exit status as a shell would."""
    from torch_tpu._startup import _settings

    _settings.say(f"running {script}; each program that is not in the cache gets a line")
    environment = os.environ | {"TORCH_TPU_LOG": ",".join(_settings.log_topics() | {"compiles"})}
    status = subprocess.run([sys.executable, script, *arguments], env=environment).returncode
    return status if status >= 0 else 128 - status


def _build_stock() -> int:
    from torchtpu import _stock

    total, done, lock = len(_stock.pieces()), 0, threading.Lock()
    environment = os.environ | {"TORCH_TPU_BOUNDS": "stock", "TORCH_TPU_EAGER_MODE": "strict"}

    def work(index: int) -> int:
        nonlocal done
        command = [sys.executable, "-m", _stock.__name__, str(index), str(_workers())]
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as worker:
            for _ in worker.stdout or ():
                with lock:
                    done += 1
                    _show_progress(done, total, "groups of stock kernels")
        return abs(worker.returncode)

    with concurrent.futures.ThreadPoolExecutor(_workers()) as pool:
        return max(pool.map(work, range(_workers())))


def _compile_for(target: str, script: Path | None, arguments: list[str]) -> int:
    from torch_tpu import _core, tpu
    from torch_tpu._cache import _disk_cache
    from torch_tpu._startup import _platform, _settings
    from torch_tpu.tpu.programs import check_target
    from torchtpu import _stock

    check_target(target)
    libtpu, cache = _platform.required_libtpu(target), _disk_cache.open_for_device()
    if cache is None:
        return 1
    os.environ["TORCH_TPU_CACHE_DIR"] = "off"  # this machine's own programs are not wanted
    if not script:
        os.environ.update(TORCH_TPU_BOUNDS="stock", TORCH_TPU_EAGER_MODE="strict")
    _settings.say(f"running {script or 'the stock kernels'} here, to find the programs")
    _core.check("tt_assume_target", target.encode())
    with tpu.capture() as programs:
        status = _scripts.run(script, arguments) if script else 0
        for piece in [] if script else _stock.pieces():
            piece()
    _compile_all(programs, target, libtpu, cache)
    _settings.say("loading them has not been tested on a TPU; one that fails is compiled there")
    return status


def _compile_all(programs: Sequence["Program"], target: str, libtpu: Path, cache: int) -> None:
    from torch_tpu import _core
    from torch_tpu.tpu.programs import compile_or_go_plain

    wanted = {
        (program.stablehlo(target), _core.call("tt_program_is_quick", program._handle)): program
        for program in programs
    }
    pool = concurrent.futures.ThreadPoolExecutor(_workers())

    @functools.cache
    def job(text: str, is_quick: bool) -> concurrent.futures.Future[None]:
        return pool.submit(_core.precompile_for, text, is_quick, target, libtpu, cache)

    def finish(is_quick: bool, text: str) -> None:
        job(text, is_quick).result()

    try:
        for each in wanted:
            job(*each)
        # Only this thread prints, since going plain switches the kernels off for all of them.
        for done, ((_, is_quick), program) in enumerate(wanted.items(), 1):
            compile_or_go_plain(
                functools.partial(program.stablehlo, target), functools.partial(finish, is_quick)
            )
            _show_progress(done, len(wanted), f"programs compiled for {target}")
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
