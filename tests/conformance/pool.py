"""Worker processes that may crash or hang without ending the run.

They are forked from a parent that has imported everything and never opened the device, so a new
one costs nothing.
"""

import faulthandler
import multiprocessing
import multiprocessing.connection
import time

# A worker's caches of fragments and programs are of no use to later tasks.
_TASKS_PER_WORKER = 100


class WorkerLost(Exception):
    """Stands in for the result of a task whose worker crashed or ran out of time."""


def _serve(function, tasks, connection):
    faulthandler.enable(all_threads=False)
    while True:
        connection.send(function(tasks[connection.recv()]))


class _Worker:
    def __init__(self, function, tasks):
        context = multiprocessing.get_context("fork")
        self.connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(function, tasks, theirs), daemon=True)
        self._process.start()
        theirs.close()
        self.tasks_left = _TASKS_PER_WORKER
        self.index = self.deadline = None

    def begin(self, index, timeout):
        self.index, self.deadline = index, time.monotonic() + timeout
        self.tasks_left -= 1
        self.connection.send(index)

    def finish(self):
        if not self.connection.poll():
            return WorkerLost("the worker ran out of time")
        try:
            return self.connection.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            return WorkerLost(f"the worker died with status {self._process.exitcode}")

    def stop(self):
        self._process.kill()
        self._process.join()
        self.connection.close()


def run_tasks(function, tasks, worker_count, timeout):
    """Yields each task with function(task), or with a WorkerLost, as they finish."""
    waiting = list(reversed(range(len(tasks))))
    idle, busy = [], []
    try:
        while waiting or busy:
            while waiting and len(busy) < worker_count:
                busy.append(idle.pop() if idle else _Worker(function, tasks))
                busy[-1].begin(waiting.pop(), timeout)
            worker = _next_to_finish(busy)
            result = worker.finish()
            busy.remove(worker)
            if isinstance(result, WorkerLost) or worker.tasks_left == 0:
                worker.stop()
            else:
                idle.append(worker)
            yield tasks[worker.index], result
    finally:
        for worker in idle + busy:
            worker.stop()


def _next_to_finish(workers):
    oldest = min(workers, key=lambda worker: worker.deadline)
    by_connection = {worker.connection: worker for worker in workers}
    ready = multiprocessing.connection.wait(by_connection, oldest.deadline - time.monotonic())
    return by_connection[ready[0]] if ready else oldest
