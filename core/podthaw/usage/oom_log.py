"""Parses OOM kills from the kernel's log. The lines are those of mm/oom_kill.c and mm/memcontrol.c.

One kill is a run of records, sampled above the patterns below. The kernel rate-limits the report, so in a storm of
kills there may be only the line that names the victim.
"""

import re

from podthaw.api.record import Record
from podthaw.api.usage import Memory, Victim

# python3 invoked oom-killer: gfp_mask=0xcc0(GFP_KERNEL), order=0, oom_score_adj=0
_BEGINS = re.compile(r".{1,64} invoked oom-killer: gfp_mask=", re.DOTALL)
# memory: usage 65536kB, limit 65536kB, failcnt 37
_LIMIT = re.compile(r"memory: usage \d+kB, limit (\d{1,15})kB")
# Memory cgroup stats for /kubepods/pod1234:
# anon 66060288
# file 4096
# Tasks state (memory values in pages):
_STAT = re.compile(r"(?m)^([a-z_]{3,30}) (\d{1,18})$")
_STATS_BEGIN, _STATS_END = "Memory cgroup stats for ", "Tasks state "
# oom-kill:constraint=CONSTRAINT_MEMCG,nodemask=(null),cpuset=ab12,mems_allowed=0,oom_memcg=/kubepods/pod1234,task_memcg=/kubepods/pod1234/ab12,task=python3,pid=4242,uid=0
_CHOICE = re.compile(
    r"oom-kill:constraint=\w+,.*?(?:,oom_memcg=(/.*?)|,global_oom),task_memcg=(/.*?),task=.{0,64},pid=\d+,uid=",
    re.DOTALL,
)
# Tasks in /kubepods/pod1234/ab12 are going to be killed due to memory.oom.group set
_GROUP = re.compile(r"Tasks in (/.*) are going to be killed due to memory\.oom\.group set")
# Memory cgroup out of memory: Killed process 4242 (python3) total-vm:80000kB, anon-rss:64512kB, file-rss:4kB, shmem-rss:0kB, UID:0
_KILLED = re.compile(
    r"(?:Memory cgroup out of memory|Out of memory[^:]*): Killed process (\d{1,10}) \((.{0,64})\) "
    r"total-vm:\d+kB, anon-rss:(\d{1,15})kB, file-rss:(\d{1,15})kB, shmem-rss:(\d{1,15})kB",
    re.DOTALL,
)
_WANTED_STATS = {
    *("anon", "file", "shmem", "sock", "kernel", "slab", "slab_reclaimable", "kernel_stack", "pagetables", "percpu"),
    *("file_dirty", "file_writeback"),
    *("total_rss", "total_cache", "total_shmem", "total_dirty", "total_writeback"),
}
_MAX_VICTIMS = 10
_SAME_KILL_SECONDS = 5


class OomKill(Record):
    """One act of the OOM killer."""

    at: float  # since boot
    key: str  # identifies the kill, and is the same for every reader of the log
    victims: list[Victim] = []
    omitted_victims: int = 0
    counted: int = 0  # what it adds to the cgroup's oom_kill, which can count a group's first victim twice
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
    sampled_dirty_percent: int | None = None


class OomLogParser:
    """Takes the kernel's records in order. A kill is complete when the next begins, or when the log falls quiet."""

    def __init__(self) -> None:
        self._kill: OomKill | None = None
        self._in_stats = self._in_group = False
        self._last_at = 0.0
        self._complete: list[OomKill] = []

    @property
    def has_news(self) -> bool:
        """True if a kill that is not complete yet has a victim."""
        return bool(self._kill and self._kill.victims)

    @property
    def has_complete(self) -> bool:
        return bool(self._complete)

    def take(self, quiet: bool = True) -> list[OomKill]:
        """Return the complete kills, each once. `quiet` says that the log has fallen quiet, which completes the last."""
        if quiet and self.has_news:
            self._end()
        complete, self._complete = self._complete, []
        return complete

    def _end(self) -> None:
        if self._kill and self._kill.victims:
            self._complete.append(self._kill)
        self._kill = None
        self._in_stats = self._in_group = False

    def feed(self, at: float, text: str) -> None:
        """`at` is the record's own time."""
        killed = _KILLED.match(text)
        is_next_kill = killed and self._kill and self._kill.victims and not self._in_group
        if is_next_kill or _BEGINS.match(text) or at - self._last_at > _SAME_KILL_SECONDS:
            self._end()
        self._last_at = at
        if self._kill is None and (killed or _BEGINS.match(text) or _CHOICE.match(text)):
            self._kill = OomKill(at, f"{at:.6f}")
        if self._kill and killed:
            self._add_victim(self._kill, killed)
        elif self._kill:
            self._add_detail(self._kill, text)

    def _add_victim(self, kill: OomKill, line: re.Match[str]) -> None:
        pid = int(line[1])
        sizes = [int(kib) << 10 for kib in line.groups()[2:]]
        kill.counted += 1
        if any(victim.pid == pid for victim in kill.victims):
            return
        kill.anon_bytes += sizes[0]
        if len(kill.victims) < _MAX_VICTIMS:
            kill.victims.append(Victim(pid, line[2], sum(sizes)))
        else:
            kill.omitted_victims += 1

    def _add_detail(self, kill: OomKill, text: str) -> None:
        if text.startswith((_STATS_BEGIN, _STATS_END)):
            self._in_stats = text.startswith(_STATS_BEGIN)
        elif match := _LIMIT.match(text):
            kill.limit_bytes = int(match[1]) << 10
        elif match := _CHOICE.match(text):
            kill.full_cgroup, kill.cgroup = match[1], match[2]
        elif match := _GROUP.match(text):
            kill.cgroup = kill.cgroup or match[1]
            self._in_group = True
        elif self._in_stats:
            kill.stats |= {
                key: int(value) for key, value in _STAT.findall(text.replace("\\x0a", "\n")) if key in _WANTED_STATS
            }
