"""Worker processes that run one function after another, each time in a fresh process group."""

import contextlib
import faulthandler
import itertools
import multiprocessing
import multiprocessing.connection
import os
import time
import traceback
import warnings
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist

from tests.quick_compiles import use_quick_compiles
from torch_tpu import _core

CARRIERS = ("gloo", "stablehlo")
MAX_SECONDS = 240
DIED = "died"

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.distributed.ranks", "torch._dynamo", "pytest"])


def _run_one(rank, size, store, backend, timeout, function, arguments):
    use_quick_compiles()
    _core.set_bounding("auto")
    dist.init_process_group(
        backend, f"file://{store}", timedelta(seconds=timeout), world_size=size, rank=rank
    )
    result = function(*arguments)
    if dist.is_initialized():
        dist.destroy_process_group()
    return result


def _serve(rank, connection, cache, settings):
    os.environ.update(
        GLOO_SOCKET_IFNAME="lo",
        TORCH_TPU_PLATFORM="cpu",
        TORCH_TPU_CACHE_DIR=cache,
        TORCH_TPU_FALLBACK="error",
    )
    os.environ.update(settings)
    faulthandler.enable()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", FutureWarning)
    with contextlib.suppress(EOFError):
        while True:
            variables, *job = connection.recv()
            try:
                with mock.patch.dict(os.environ, variables):
                    connection.send((_run_one(rank, *job), None))
            except BaseException:
                connection.send((None, traceback.format_exc()))


class Ranks:
    def __init__(self, folder, cache, settings_of=lambda rank: {}):
        self._settings_of = settings_of
        self._stores = (folder / f"store{number}" for number in itertools.count())
        self._cache = str(cache)
        self._workers = []

    def run(self, size, function, *arguments, carrier="gloo", backend="tpu_dist", timeout=300):
        """Returns each rank's result, which must be plain data. A rank that dies gives DIED."""
        for rank in range(len(self._workers), size):
            ours, theirs = _context.Pipe()
            start = rank, theirs, self._cache, self._settings_of(rank)
            process = _context.Process(target=_serve, args=start, daemon=True)
            process.start()
            theirs.close()
            self._workers.append((process, ours))
        job = size, next(self._stores), backend, timeout, function, arguments
        waiting = {pipe: rank for rank, (_, pipe) in enumerate(self._workers[:size])}
        for pipe in waiting:
            pipe.send(({"TORCH_TPU_COLLECTIVES": carrier}, *job))
        try:
            results = self._collect(waiting)
        except BaseException:
            self.stop()
            raise
        if len(results) < size:
            self.stop()
        return [results.get(rank, DIED) for rank in range(size)]

    def _collect(self, waiting):
        results, deadline = {}, time.monotonic() + MAX_SECONDS
        while waiting:
            ready = multiprocessing.connection.wait(waiting, deadline - time.monotonic())
            assert ready, f"ranks {sorted(waiting.values())} hang"
            for pipe in ready:
                rank = waiting.pop(pipe)
                with contextlib.suppress(EOFError):
                    results[rank], failure = pipe.recv()
                    assert not failure, f"on rank {rank}:\n{failure}"
        return results

    def check(self, size, function, *arguments, **options):
        """For a function that asserts for itself."""
        assert DIED not in self.run(size, function, *arguments, **options)

    def stop(self):
        for process, pipe in self._workers:
            process.kill()
            process.join()
            pipe.close()
        self._workers = []
