"""The clock that dates the history, and what `status` says when another clock looks wrong.

The history is dated by the API server's clock, since questions come in its times. That clock is compared with the time
since boot, which nobody can set. A large jump that the node's own clock does not share is followed only once it has
lasted, so that one API server with a wrong date leaves no hole. No clock decides what is deleted: see `retention`.
"""

from pathlib import Path

from podthaw.api.health import HealthProblem
from podthaw.text import count, duration_in_words
from podthaw_sidecar.history.store import LastWrite

_NOISE_SECONDS = 3
_JUMP_SECONDS = 60
_DOUBT_SECONDS = 300
_REPORT_SECONDS = 3600  # how long `status` mentions a jump
_DAY = 86400
_UNLIKELY_DOWNTIME_SECONDS = 14 * _DAY


def boot_id() -> str:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return ""


def _length(seconds: float) -> str:
    seconds = abs(seconds)
    return count(round(seconds / _DAY), "day") if seconds >= 3 * _DAY else duration_in_words(seconds)


class HistoryClock:
    def __init__(self, boot: str) -> None:
        self.boot = boot
        self.offset: float | None = None  # added to a time since boot, it gives the history's time
        self.node_lag = 0  # added to a time that the kubelet wrote, it gives the history's time
        self.doubted_since: float | None = None  # since when it has not followed the API server's clock
        self.problem: HealthProblem | None = None
        self.last_write: LastWrite | None = None  # of the previous sidecar. The store's thread sets it
        self._jump = float("-inf"), ""

    def follow(self, now: float, api_offset: float, api_lead: float) -> float:
        """Returns the offset. `now` is a tick's time since boot; the API server's clock leads the node's by `api_lead`."""
        if last := self.last_write:
            self.last_write = None
            self._compare_with(last, now, api_offset)
        offset = _aligned(api_offset, now) if self.offset is None else self.offset
        step = api_offset - offset
        clocks_agree = abs(api_lead) <= _JUMP_SECONDS
        if abs(step) > _JUMP_SECONDS:
            self._note_jump(now, step)
        if abs(step) > _JUMP_SECONDS and not clocks_agree:
            if self.doubted_since is None:
                self.doubted_since = now
            if now - self.doubted_since >= _DOUBT_SECONDS:
                self.doubted_since = None
        else:
            self.doubted_since = None
        if abs(step) > _NOISE_SECONDS and self.doubted_since is None:
            offset = _aligned(api_offset, now)
        self.offset = offset
        lag = round(offset - api_offset + api_lead)
        self.node_lag = lag if abs(lag) > 2 * _NOISE_SECONDS else 0
        self.problem = self._problem(now, 0 if clocks_agree else api_lead)
        return offset

    def _compare_with(self, last: LastWrite, now: float, api_offset: float) -> None:
        downtime = now + api_offset - last.until
        if self.boot and last.boot == self.boot:
            if self.offset is None:
                self.offset = _aligned(last.offset, now)
            elif abs(api_offset - last.offset) > _JUMP_SECONDS:
                self._note_jump(now, api_offset - last.offset)
        elif downtime < -_JUMP_SECONDS:
            self._note_jump(now, downtime)
        elif downtime > _UNLIKELY_DOWNTIME_SECONDS:
            self._jump = now, f"Either the node was not watched for {_length(downtime)}, or the clock has jumped ahead."

    def _note_jump(self, now: float, step: float) -> None:
        direction = "ahead" if step > 0 else "back"
        self._jump = now, f"The API server's clock jumped {direction} by {_length(step)} within the last hour."

    def _problem(self, now: float, api_lead: float) -> HealthProblem | None:
        sentences = []
        if now - self._jump[0] < _REPORT_SECONDS:
            sentences.append(self._jump[1])
        if api_lead:
            side = "ahead of" if api_lead > 0 else "behind"
            sentences.append(f"The API server's clock is {_length(api_lead)} {side} the node's.")
        if not sentences:
            return None
        advice = "No history was deleted for it, but some may be misdated. Check NTP on the node and the API servers."
        return HealthProblem("ClockWrong", " ".join([*sentences, advice]))


def _aligned(offset: float, now: float) -> float:
    """The nearest offset with which each tick falls on a whole second."""
    return round(now + offset) - now
