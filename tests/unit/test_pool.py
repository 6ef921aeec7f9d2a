import threading
import time

from podthaw.node.pool import DeadlinePool


def test_a_worker_that_was_merely_slow_leaves_the_batch_to_the_one_that_took_over():
    taken_over, slow_one_is_back = threading.Event(), threading.Event()

    def slow():
        assert taken_over.wait(10)
        slow_one_is_back.set()
        return threading.get_ident()

    def quick():
        taken_over.set()
        assert slow_one_is_back.wait(10)
        threading.Event().wait(0.002)  # lets the other worker run, if it is still at the batch
        return threading.get_ident()

    workers = DeadlinePool(2).run({"slow": slow} | dict.fromkeys(range(5), quick), 20)
    assert len(workers) == 6 and workers.pop("slow") not in workers.values()


def compute(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        pass
    return True


def test_reads_that_are_slow_for_want_of_cpu_get_no_crowd_of_workers():
    pool = DeadlinePool()
    assert len(pool.run(dict.fromkeys(range(7), lambda: compute(0.2)), 60)) == 7
    assert pool.workers <= 4  # not 1, since a busy machine can leave a worker with no CPU at all for a moment


def test_a_read_that_computes_without_end_does_not_hold_up_the_rest():
    over = threading.Event()

    def endless():
        while not over.is_set():
            pass

    try:
        assert "next" in DeadlinePool().run({"endless": endless, "next": over.set}, 20)
    finally:
        over.set()
