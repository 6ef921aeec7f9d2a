"""Days of a pod's history, as a node would answer with them, without the time that recording them takes."""

import itertools

from podthaw.history.model import WHOLE, Past, Run, Sizes, Spread, Step
from podthaw.history.steps import count_into

MIB, HOUR, DAY = 1 << 20, 3600, 86400
_numbers = itertools.count()


def sizes(cpu=(None, None), mebibytes=(None, None), is_init=False):
    """Each pair is a request and a limit."""
    return Sizes(*cpu, *(value and value * MIB for value in mebibytes), is_init)


def add_container(past, name, size, millicores, mebibytes, throttled=0, seconds=None):
    """It runs for the first `seconds` of the pod's life, or for all of it."""
    [whole] = past.steps[WHOLE]
    seconds, held = seconds or whole.seconds, mebibytes * MIB
    step = Step(whole.at, whole.at + seconds, seconds, millicores, millicores, whole.at, None, held, held, whole.at)
    if size.limit_millicores:
        step.periods, step.throttled_periods = 10 * seconds, round(10 * seconds * throttled)
    past.steps[name], past.spreads[name], past.run.sizes[name] = [step], Spread(), size
    count_into(past.spreads[name].millicores, [millicores], seconds)
    count_into(past.spreads[name].kib, [held >> 10], seconds)
    return past


def past_of(workload, until, seconds, size, millicores=20, mebibytes=50, throttled=0, marks=(), **run):
    """A pod with the container `app`, which ran steadily."""
    number = next(_numbers)
    run = {"uid": f"uid-{number}", "namespace": "shop", "name": f"pod-{number}", "workload": workload} | run
    past = Past(Run(**run), {WHOLE: [Step(until - seconds, until, seconds)]}, list(marks))
    return add_container(past, "app", size, millicores, mebibytes, throttled)
