"""Runs reads that can block for ever, and returns those that finish by a deadline.

A read under /proc can wait for a lock that a wedged process holds, and a dead mount blocks whoever touches it. Such a
read has no timeout, and Python cannot cancel it. So the caller hands its reads to a worker thread as a batch of jobs,
waits until the deadline, and goes on with the results that are in. A missing key means that the job hung, raised or
never started. The caller must take that as unknown.

Most reads take microseconds, and threads that run side by side only compete for the GIL. So one worker does the whole
batch, while the caller watches that worker's CPU clock. If the clock stops, the worker is blocked, and another takes
over the jobs that are left. A worker that is slow because the node is short of CPU gets longer, since more threads
would not help.

A worker that hangs is lost until its read returns. Two rules bound the loss: a job is skipped while an earlier one with
the same key is still running, and a pool has a maximum of workers. Each kind of read has a pool of its own, so that one
kind cannot use up the workers of another. Workers are daemon threads, which `ThreadPoolExecutor` does not offer, so a
hung one does not keep the program from exiting.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Mapping
from queue import SimpleQueue
from typing import Any, TypeVar

_K = TypeVar("_K", bound=Hashable)
_V = TypeVar("_V")

MAX_WORKERS = 32
_BLOCKED_SECONDS = 0.025  # a worker that gets no CPU time for this long is taken to be blocked
_MAX_JOB_SECONDS = 1  # for one that does get CPU time; at most a quarter of the batch's time


def _own_cpu_clock() -> int | None:
    """None where threads have no clocks, as on macOS. A slow worker is then taken for a blocked one."""
    return time.pthread_getcpuclockid(threading.get_ident()) if hasattr(time, "pthread_getcpuclockid") else None


class _Batch:
    def __init__(self, jobs: list[tuple[Any, Callable[[], Any]]]) -> None:
        self.waiting = deque(jobs)
        self.left = len(jobs)  # jobs that are waiting or running
        self.results: dict[Any, Any] = {}
        self.done = threading.Event()
        self.out_of_memory = False
        self.workers_requested = 0
        self.workers_joined = 0
        self.cpu_clock: int | None = None  # of the last worker to join
        self.job_began = 0.0
        self._cpu_seen = -1

    def needs_a_worker(self, max_job_seconds: float) -> bool:
        """True if the batch has no worker yet, or its worker is blocked or has spent `longest_job` seconds on one job."""
        if self.workers_joined < self.workers_requested:
            return False
        cpu_before = self._cpu_seen
        if (clock := self.cpu_clock) is not None:
            self._cpu_seen = time.clock_gettime_ns(clock)
        timeout = _BLOCKED_SECONDS if self._cpu_seen == cpu_before else max_job_seconds
        return not self.workers_requested or time.monotonic() - self.job_began >= timeout


class DeadlinePool:
    def __init__(self, max_workers: int = MAX_WORKERS) -> None:
        self._max_workers = max_workers
        self._batches: SimpleQueue[_Batch] = SimpleQueue()
        self._lock = threading.Lock()
        self._running: set[Hashable] = set()
        self._idle = 0
        self.workers = 0

    def run(self, jobs: Mapping[_K, Callable[[], _V]], seconds: float) -> dict[_K, _V]:
        """The results that are in after `seconds`. A job is skipped if an earlier one with its key has not returned."""
        batch = _Batch([(key, job) for key, job in jobs.items() if key not in self._running])
        deadline = time.monotonic() + seconds
        max_job_seconds = min(_MAX_JOB_SECONDS, seconds / 4)
        while batch.left and not batch.out_of_memory and (remaining := deadline - time.monotonic()) > 0:
            if batch.waiting and batch.needs_a_worker(max_job_seconds) and not self._add_worker(batch):
                break
            batch.done.wait(min(_BLOCKED_SECONDS, remaining) if batch.waiting else remaining)
        with self._lock:
            batch.waiting.clear()
            # The command caps its own memory. A result that is missing for that reason must not pass for a hung read.
            if batch.out_of_memory:
                raise MemoryError
            return dict(batch.results)

    def _add_worker(self, batch: _Batch) -> bool:
        """False if waiting is pointless: no worker has the batch, and every worker is held by an earlier job."""
        with self._lock:
            if self._idle:
                self._idle -= 1
            elif self.workers < self._max_workers:
                self.workers += 1
                threading.Thread(target=self._work, name="proc-reader", daemon=True).start()
            else:
                return len(self._running) < self.workers or batch.left > len(batch.waiting)
        batch.workers_requested += 1
        self._batches.put(batch)
        return True

    def _work(self) -> None:
        cpu_clock = _own_cpu_clock()
        while True:
            batch = self._batches.get()
            with self._lock:
                batch.cpu_clock = cpu_clock
                batch.job_began = time.monotonic()
                batch.workers_joined += 1
                turn = batch.workers_joined
            while self._do_one(batch, turn):
                pass

    def _do_one(self, batch: _Batch, turn: int) -> bool:
        """Runs the batch's next job. False when this worker is to leave the batch."""
        with self._lock:
            # A worker that was only slow leaves the rest to its successor. Two would fight the sampler for the GIL.
            if not batch.waiting or turn < batch.workers_joined:
                self._idle += 1
                if not batch.left:
                    batch.done.set()
                return False
            key, job = batch.waiting.popleft()
            self._running.add(key)
            batch.job_began = time.monotonic()
        try:
            results = {key: job()}
        except MemoryError:
            batch.out_of_memory = True
            results = {}
        except Exception:
            logging.getLogger(__name__).exception("Reading %s failed", key)
            results = {}
        with self._lock:
            self._running.discard(key)
            batch.results |= results
            batch.left -= 1
        return True
