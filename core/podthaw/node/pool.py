"""Runs reads that can block for ever, as any read of a wedged process's files can."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Mapping
from queue import SimpleQueue
from typing import Any, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

MOST_WORKERS = 32
_GLANCE_SECONDS = 0.025  # a worker that gets no CPU time for this long is taken to be blocked
_LONGEST_JOB_SECONDS = 1  # for one that does get CPU time; at most a quarter of the batch's time


def _own_cpu_clock() -> int | None:
    """None where threads have no clocks, as on macOS. A slow worker is then taken for a blocked one."""
    return time.pthread_getcpuclockid(threading.get_ident()) if hasattr(time, "pthread_getcpuclockid") else None


class _Batch:
    def __init__(self, jobs: list[tuple[Any, Callable[[], Any]]]) -> None:
        self.waiting = deque(jobs)
        self.left = len(jobs)
        self.results: dict[Any, Any] = {}
        self.done = threading.Event()
        self.out_of_memory = False
        self.called = self.joined = 0  # workers so far
        self.cpu_clock: int | None = None  # of the last worker to join
        self.job_began = 0.0
        self._cpu_seen = -1

    def needs_a_worker(self, longest_job: float) -> bool:
        """Not when the worker only lacks CPU: more of them would take it from each other, and from the sampler."""
        if self.joined < self.called:
            return False
        before, clock = self._cpu_seen, self.cpu_clock
        if clock is not None:
            self._cpu_seen = time.clock_gettime_ns(clock)
        patience = _GLANCE_SECONDS if self._cpu_seen == before else longest_job
        return not self.called or time.monotonic() - self.job_began >= patience


class DeadlinePool:
    """One worker does a whole batch; another takes over only when it stalls. Workers never hold up exit."""

    def __init__(self, most_workers: int = MOST_WORKERS) -> None:
        self._most_workers = most_workers
        self._batches: SimpleQueue[_Batch] = SimpleQueue()
        self._lock = threading.Lock()
        self._running: set[Hashable] = set()
        self._idle = 0
        self.workers = 0

    def run(self, jobs: Mapping[K, Callable[[], V]], seconds: float) -> dict[K, V]:
        """The results that are in after `seconds`. A key whose earlier job has not returned is left alone."""
        batch = _Batch([(key, job) for key, job in jobs.items() if key not in self._running])
        deadline = time.monotonic() + seconds
        longest_job = min(_LONGEST_JOB_SECONDS, seconds / 4)
        while batch.left and not batch.out_of_memory and (remaining := deadline - time.monotonic()) > 0:
            if batch.waiting and batch.needs_a_worker(longest_job) and not self._add_worker(batch):
                break
            batch.done.wait(min(_GLANCE_SECONDS, remaining) if batch.waiting else remaining)
        with self._lock:
            batch.waiting.clear()
            if batch.out_of_memory:  # under the command's memory cap. The missing result must not pass for a hung read
                raise MemoryError
            return dict(batch.results)

    def _add_worker(self, batch: _Batch) -> bool:
        """False if no worker has the batch and none is to be had."""
        with self._lock:
            if self._idle:
                self._idle -= 1
            elif self.workers < self._most_workers:
                self.workers += 1
                threading.Thread(target=self._work, name="proc-reader", daemon=True).start()
            else:
                return len(self._running) < self.workers or batch.left > len(batch.waiting)
        batch.called += 1
        self._batches.put(batch)
        return True

    def _work(self) -> None:
        cpu_clock = _own_cpu_clock()
        while True:
            batch = self._batches.get()
            with self._lock:
                batch.cpu_clock, batch.job_began = cpu_clock, time.monotonic()
                batch.joined = turn = batch.joined + 1
            while self._do_one(batch, turn):
                pass

    def _do_one(self, batch: _Batch, turn: int) -> bool:
        with self._lock:
            # One that was merely slow gives way: workers side by side only fight the sampler for the interpreter.
            if not batch.waiting or turn < batch.joined:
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
