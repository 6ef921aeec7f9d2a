"""Days of a pod's history, as a node would answer with them, without the time that recording them takes."""

import itertools

from podthaw.history.model import WHOLE, Distributions, HistoryStep, PodPast, PodRun, RequestsAndLimits
from podthaw.history.steps import add_to_distribution

MIB, HOUR, DAY = 1 << 20, 3600, 86400
_numbers = itertools.count()


def sizes(cpu=(None, None), mebibytes=(None, None), is_init=False):
    """Each pair is a request and a limit."""
    return RequestsAndLimits(*cpu, *(value and value * MIB for value in mebibytes), is_init)


def add_container(past, name, size, millicores, mebibytes, throttled=0, seconds=None):
    """It runs for the first `seconds` of the pod's life, or for all of it."""
    [whole] = past.steps[WHOLE]
    seconds, held = seconds or whole.seconds, mebibytes * MIB
    step = HistoryStep(
        whole.at, whole.at + seconds, seconds, millicores, millicores, whole.at, None, held, held, whole.at
    )
    if size.limit_millicores:
        step.periods, step.throttled_periods = 10 * seconds, round(10 * seconds * throttled)
    past.steps[name], past.distributions[name], past.run.sizes[name] = [step], Distributions(), size
    add_to_distribution(past.distributions[name].millicores, [millicores], seconds)
    add_to_distribution(past.distributions[name].kib, [held >> 10], seconds)
    return past


def past_of(workload, until, seconds, size, millicores=20, mebibytes=50, throttled=0, marks=(), **run):
    """A pod with the container `app`, which ran steadily."""
    number = next(_numbers)
    run = {"uid": f"uid-{number}", "namespace": "shop", "name": f"pod-{number}", "workload": workload} | run
    past = PodPast(PodRun(**run), {WHOLE: [HistoryStep(until - seconds, until, seconds)]}, list(marks))
    return add_container(past, "app", size, millicores, mebibytes, throttled)
