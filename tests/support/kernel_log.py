"""The records of an OOM kill, in the form of the kernel's log. tests/node has real ones."""


def kill_records(at, victims, cgroup=None, full_cgroup=None, limit_kib=65536, stats=None):
    """Each victim is a PID, a name and its KiB. Without `cgroup`, the kernel logs as it does under a storm of kills."""
    lines = []
    if cgroup:
        lines.append(f"{victims[0][1]} invoked oom-killer: gfp_mask=0xcc0(GFP_KERNEL), order=0, oom_score_adj=0")
        if full_cgroup:
            lines += [f"memory: usage {limit_kib}kB, limit {limit_kib}kB, failcnt 87"]
            lines += [
                f"Memory cgroup stats for /{full_cgroup}:",
                *(f"{key} {value}" for key, value in (stats or {}).items()),
            ]
        lines.append("Tasks state (memory values in pages):")
        whose = f"CONSTRAINT_MEMCG,nodemask=(null),cpuset=x,mems_allowed=0,oom_memcg=/{full_cgroup}"
        whose = whose if full_cgroup else "CONSTRAINT_NONE,nodemask=(null),cpuset=x,mems_allowed=0,global_oom"
        lines.append(f"oom-kill:constraint={whose},task_memcg=/{cgroup},task={victims[0][1]},pid={victims[0][0]},uid=0")
    killed = [
        f"{'Memory cgroup out' if full_cgroup or not cgroup else 'Out'} of memory: Killed process {pid} ({name}) "
        f"total-vm:52280kB, anon-rss:{kib}kB, file-rss:0kB, shmem-rss:0kB, UID:0 pgtables:84kB oom_score_adj:0"
        for pid, name, kib in victims
    ]
    lines.append(killed[0])
    if len(victims) > 1:
        lines += [f"Tasks in /{cgroup} are going to be killed due to memory.oom.group set", *killed[1:], killed[0]]
    return "".join(f"6,{n},{round(at * 1e6) + n},-;{line}\n" for n, line in enumerate(lines)).encode()
