import pytest

from podthaw.api.inspection import Function, Profile, Syscall, Wait
from podthaw.api.usage import Cpu, UsageStatus
from podthaw_sidecar.inspect.perf import parse_counts, parse_samples, summarise_samples
from podthaw_sidecar.inspect.summary import activity_verdict


def sampled(*functions, **syscalls):
    calls = [Syscall(name, count) for name, count in syscalls.items()]
    return Profile("perf", None, 400, [Function(*function) for function in functions], syscalls=calls)


@pytest.mark.parametrize(
    ("millicores", "profile", "verdict"),
    [
        (970, sampled(ioctl=39637, nanosleep=49), "polling: 39,637 ioctl calls for 49 sleeps"),
        (970, sampled(("queue_poll", False, 380)), "spinning in user code in `queue_poll` (95% of samples)"),
        (
            970,
            sampled(("copy_user", True, 300), write=90000),
            "busy in the kernel, most in `copy_user`, mostly called through write",
        ),
        (5, Profile("proc", waits=[Wait("io_schedule", 2)]), "waiting on disk: 2 threads in io_schedule"),
        (5, sampled(epoll_wait=50), "idle"),
        (
            970,
            sampled(("a", False, 100), ("b", False, 90), epoll_wait=30000, read=29000),
            "busy in user code, most in `a` (25%",
        ),
        (970, sampled(("a", False, 20), ("b", False, 19)), "cannot tell"),
        (970, sampled(("[dash]", False, 400)), "busy in user code, most in dash, which has no symbols"),
        (970, Profile("proc"), "cannot tell"),
        (None, sampled(), "cannot tell"),
    ],
)
def test_verdict(millicores, profile, verdict):
    assert activity_verdict(UsageStatus(window_seconds=5, cpu=Cpu(millicores)), profile)[1].startswith(verdict)


def test_perfs_output():
    sample = "   7 \n\tffffffff81000000 do_ioctl ([kernel.kallsyms])\n\t  4010 f(int) const (/app)\n\t  4020 [unknown] (/lib/libc.so.6)\n\n"
    profile = summarise_samples(parse_samples((sample * 2).encode().split(b"\n"), []), {7: "worker"})
    assert profile.functions == [Function("do_ioctl", True, 2, caller="f(int) const")]
    assert profile.stacks[0].frames == ["worker", "[libc.so.6]", "f(int) const", "do_ioctl_[k]"]
    counts = "# started\n\n12,,raw_syscalls:sys_enter,1,100.00,,\n9,,syscalls:sys_enter_ioctl,1,100.00,,\n<not counted>,,syscalls:sys_enter_read,0\n"
    assert parse_counts(counts) == [Syscall("ioctl", 9), Syscall("other", 3)]
