"""Loops that outlive any failure of the API server."""

import logging
import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from podthaw.api.health import HealthProblem
from podthaw.kube.client import ApiError
from podthaw.masking import mask
from podthaw.rules.text import clip, printable

log = logging.getLogger(__name__)
_LONGEST_BACKOFF_SECONDS = 20
_PASSING_FAILURES = 4


def start_thread(name: str, target: Callable[[], None]) -> None:
    threading.Thread(target=target, name=name, daemon=True).start()


@contextmanager
def apart_from_the_others(what: str) -> Iterator[None]:
    """For one object of many: a refusal that is only about it is logged, and does not end the step."""
    try:
        yield
    except ApiError as error:
        if not error.about_one_object:
            raise
        log.warning("%s failed: %s", what, error)


class Backoff:
    def __init__(self, what: str) -> None:
        self._what, self._failures, self._logged = what, 0, ""
        self._failed_at = float("-inf")

    @property
    def problem(self) -> HealthProblem | None:
        """While it fails again and again."""
        lately = time.monotonic() - self._failed_at < 1.5 * _LONGEST_BACKOFF_SECONDS
        if self._failures < _PASSING_FAILURES or not lately:
            return None
        return HealthProblem("Failing", f"{self._what} keeps failing: {clip(printable(mask(self._logged)), 400)}")

    def succeeded(self) -> None:
        self._failures, self._logged = 0, ""

    def failed(self, error: Exception) -> float:
        """Logs the failure, once in a row, and returns the seconds to wait."""
        if str(error) != self._logged:
            log.warning("%s failed: %s", self._what, error, exc_info=None if isinstance(error, ApiError) else error)
        self._failures, self._logged = self._failures + 1, str(error)
        unreachable = (
            isinstance(error, ApiError) and error.status == 0
        )  # which nobody could be told of until it is over
        self._failed_at = float("-inf") if unreachable else time.monotonic()
        delay = min(_LONGEST_BACKOFF_SECONDS, 0.25 * 2.0 ** min(self._failures, 10)) * random.uniform(0.5, 1)
        return max(delay, error.retry_after if isinstance(error, ApiError) else 0)


class Loop:
    """Runs `step` every `seconds`, and sooner when woken."""

    def __init__(self, name: str, step: Callable[[], None], seconds: float) -> None:
        self.name, self._step, self._seconds = name, step, seconds
        self.backoff = Backoff(name)
        self._woken = threading.Event()
        self._step_began: float | None = None

    def start(self) -> None:
        start_thread(self.name, self._run)

    def wake(self, *_: object) -> None:
        self._woken.set()

    def hung(self, seconds: float) -> bool:
        began = self._step_began
        return began is not None and time.monotonic() - began > seconds

    def _run(self) -> None:
        backoff = self.backoff
        while True:
            self._woken.clear()
            self._step_began = time.monotonic()
            try:
                self._step()
            except Exception as error:
                self._step_began = None
                time.sleep(backoff.failed(error))
            else:
                self._step_began = None
                backoff.succeeded()
                self._woken.wait(self._seconds)
