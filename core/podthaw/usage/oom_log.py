"""Reads OOM kills from the kernel's log. The lines are those of mm/oom_kill.c and mm/memcontrol.c."""

import re

from podthaw.api.record import Record
from podthaw.api.usage import Memory, Victim

_BEGINS = re.compile(r".{1,64} invoked oom-killer: gfp_mask=", re.DOTALL)
_LIMIT = re.compile(r"memory: usage \d+kB, limit (\d{1,15})kB")
_STAT = re.compile(r"(?m)^([a-z_]{3,30}) (\d{1,18})$")
_STATS_BEGIN, _STATS_END = "Memory cgroup stats for ", "Tasks state "
_CHOICE = re.compile(
    r"oom-kill:constraint=\w+,.*?(?:,oom_memcg=(/.*?)|,global_oom),task_memcg=(/.*?),task=.{0,64},pid=\d+,uid=",
    re.DOTALL,
)
_GROUP = re.compile(r"Tasks in (/.*) are going to be killed due to memory\.oom\.group set")
_KILLED = re.compile(
    r"(?:Memory cgroup out of memory|Out of memory[^:]*): Killed process (\d{1,10}) \((.{0,64})\) "
    r"total-vm:\d+kB, anon-rss:(\d{1,15})kB, file-rss:(\d{1,15})kB, shmem-rss:(\d{1,15})kB",
    re.DOTALL,
)
_KEPT_STATS = {
    *("anon", "file", "shmem", "sock", "kernel", "slab", "slab_reclaimable", "kernel_stack", "pagetables", "percpu"),
    *("total_rss", "total_cache", "total_shmem"),
}
_MOST_VICTIMS = 10
_SAME_KILL_SECONDS = 5


class Kill(Record):
    """One act of the OOM killer."""

    at: float  # since boot
    key: str  # the same for whoever reads the log
    victims: list[Victim] = []
    omitted_victims: int = 0
    counted: int = 0  # what it adds to the cgroup's counter, in which a group's first victim can stand twice
    anon_bytes: int = 0  # of the victims
    cgroup: str | None = None  # the victim's. Under a storm of kills the kernel logs the victim alone
    full_cgroup: str | None = None  # the one that reached its limit. Absent where the machine ran out
    limit_bytes: int | None = None
    stats: dict[str, int] = {}  # its memory.stat
    pod_uid: str | None = None
    container_id: str | None = None
    scope: str | None = None
    memory: Memory | None = None
    grew_from_bytes: int | None = None
    grew_in_seconds: int | None = None


class KillLog:
    """Is fed the kernel's records in order. A kill is complete when the next begins, or when the log falls quiet."""

    def __init__(self) -> None:
        self._kill: Kill | None = None
        self._in_stats = self._in_group = False
        self._last_at = 0.0
        self._complete: list[Kill] = []

    @property
    def has_news(self) -> bool:
        return bool(self._kill and self._kill.victims)

    @property
    def has_complete(self) -> bool:
        return bool(self._complete)

    def take(self, quiet: bool = True) -> list[Kill]:
        if quiet and self.has_news:
            self._end()
        complete, self._complete = self._complete, []
        return complete

    def _end(self) -> None:
        if self._kill and self._kill.victims:
            self._complete.append(self._kill)
        self._kill, self._in_stats, self._in_group = None, False, False

    def feed(self, at: float, text: str) -> None:
        """`at` is the record's own time."""
        killed = _KILLED.match(text)
        another = killed and self._kill and self._kill.victims and not self._in_group
        if another or _BEGINS.match(text) or at - self._last_at > _SAME_KILL_SECONDS:
            self._end()
        self._last_at = at
        if self._kill is None and (killed or _BEGINS.match(text) or _CHOICE.match(text)):
            self._kill = Kill(at, f"{at:.6f}")
        if self._kill and killed:
            self._add_victim(self._kill, killed)
        elif self._kill:
            self._add_detail(self._kill, text)

    def _add_victim(self, kill: Kill, line: re.Match[str]) -> None:
        pid, sizes = int(line[1]), [int(kib) << 10 for kib in line.groups()[2:]]
        kill.counted += 1
        if any(victim.pid == pid for victim in kill.victims):
            return
        kill.anon_bytes += sizes[0]
        if len(kill.victims) < _MOST_VICTIMS:
            kill.victims.append(Victim(pid, line[2], sum(sizes)))
        else:
            kill.omitted_victims += 1

    def _add_detail(self, kill: Kill, text: str) -> None:
        if text.startswith((_STATS_BEGIN, _STATS_END)):
            self._in_stats = text.startswith(_STATS_BEGIN)
        elif match := _LIMIT.match(text):
            kill.limit_bytes = int(match[1]) << 10
        elif match := _CHOICE.match(text):
            kill.full_cgroup, kill.cgroup = match[1], match[2]
        elif match := _GROUP.match(text):
            kill.cgroup, self._in_group = kill.cgroup or match[1], True
        elif self._in_stats:
            kill.stats |= {
                key: int(value) for key, value in _STAT.findall(text.replace("\\x0a", "\n")) if key in _KEPT_STATS
            }
