import threading

from podthaw.kernel.pool import DeadlinePool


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
