"""The tracer runs here for one process and its children only. Tracing a whole node is for tests/node."""

import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest

from podthaw.node.tree import LiveTree
from podthaw.reading import Unread
from podthaw_sidecar.tracing.identities import Identities
from podthaw_sidecar.tracing.signals import SignalLog, SignalWatch
from podthaw_sidecar.tracing.tracer import Exited, Fatal, Lost, NewCgroup, Reaped, Sent, Task, Tracer

POD = "0b5c2a1e-7f3d-4c8a-9e21-5d6f7a8b9c0d"
APP, OTHER = "a" * 64, "b" * 64
APP_CGROUP, OTHER_CGROUP, RUNTIME_CGROUP, SSH_CGROUP = range(10**12, 10**12 + 4)
INIT, CHILD, RUNC, KILL, SHELL = 4751, 4799, 5276, 4900, 4890


def clock():
    return time.clock_gettime(time.CLOCK_BOOTTIME)


@pytest.fixture
def traced():
    """Runs a shell script under a tracer, and gives the tracer and the script's output."""
    with ExitStack() as cleanup:

        def run(script):
            shell = subprocess.Popen(["sh", "-c", f"read go; {script}"], stdin=-1, stdout=-1, text=True)
            try:
                tracer = cleanup.enter_context(Tracer("/", shell.pid))
            except OSError as error:
                shell.kill()
                pytest.skip(f"this kernel does not allow tracepoints: {error}")
            return tracer, shell.communicate("\n")[0].split()

        yield run


def test_a_sender_and_a_target_that_are_gone_are_still_named(traced):
    began = clock()
    killer = f"{sys.executable} -Sc 'import os, sys; print(os.getpid()); os.kill(int(sys.argv[1]), 9)'"
    tracer, (shell, target, sender) = traced(f"sleep 60 & echo $$ $!; {killer} $!; wait")
    [sent] = [record for record in tracer.take() if isinstance(record, Sent)]
    assert (sent.number, sent.target_command, sent.sender.pid) == (9, "sleep", int(sender))
    assert began < sent.at < clock()
    identities = Identities(LiveTree(), tracer)
    found = identities.sender(sent)
    assert (found.command, found.parent, found.is_runtime) == (os.path.basename(sys.executable), "sh", False)
    assert tracer.parent_at_exit(int(sender), began) == int(shell)
    assert identities.target(sent).pid == int(target)
    assert tracer.process_exit(int(sender), clock() + 1) is None, "an earlier owner of the PID must not be blamed"


def test_the_kernel_passes_on_only_what_can_end_a_process(traced):
    script = (
        "import ctypes, os, signal; signal.signal(15, signal.SIG_IGN); signal.signal(10, print); signal.signal(6, print);"
        "[os.kill(os.getpid(), n) for n in (signal.SIGURG, 10, 6, 15)]; ctypes.string_at(8)"
    )
    tracer, _ = traced(f"ulimit -c 0; {sys.executable} -Sc '{script}' 2>/dev/null; true")
    records = tracer.take()
    assert [(r.number, r.was_dropped) for r in records if isinstance(r, Sent)] == [(6, False), (15, True)]
    assert [(r.number, r.from_kernel) for r in records if isinstance(r, Fatal)] == [(signal.SIGSEGV, True)]
    assert tracer.take() == []


def test_a_flood_is_told_as_a_loss(traced):
    tracer, _ = traced("trap '' TERM; for i in $(seq 5000); do kill $$; done")
    records = tracer.take()
    assert Lost() in records and 50 < len(records) < 5000
    assert {record.number for record in records if isinstance(record, Sent)} == {15}


@pytest.mark.parametrize(("setting", "words"), [("off", "evidence.signals is off"), ("", "--root")])
def test_nothing_is_traced_when_turned_off_or_for_another_root(tmp_path, monkeypatch, setting, words):
    monkeypatch.setenv("PODTHAW_SIGNALS", setting)
    watch = SignalWatch(LiveTree(tmp_path), clock)
    watch.run()
    assert isinstance(reading := watch.of(APP), Unread) and words in reading.why


class Node:
    """A node whose processes have all ended. The sequences below are those that the lab's node gives."""

    def __init__(self, root, older=False):
        (root / "proc/self/ns").mkdir(parents=True)
        (root / "proc/self/ns/pid").touch()  # another inode than the machine's, as in kind
        self.folder = root / f"sys/fs/cgroup/kubepods/pod{POD}"
        self.folder.mkdir(parents=True)
        (root / "sys/fs/cgroup/system.slice/containerd.service").mkdir(parents=True)
        (root / "sys/fs/cgroup/system.slice/ssh.service").mkdir()
        if older:
            (self.folder / APP).mkdir()
        self.exits = {
            RUNC: Exited(Task(RUNC, RUNC, RUNTIME_CGROUP), "runc"),
            KILL: Exited(Task(KILL, KILL, SSH_CGROUP), "kill"),
            SHELL: Exited(Task(SHELL, SHELL, SSH_CGROUP), "sh"),
        }
        self.ends(INIT, CHILD)
        self.stops = []
        self.log = SignalLog(Identities(LiveTree(root), self), 0, lambda *ids: self.stops.append(ids))
        above = "/kubepods/pod11111111-2222-3333-4444-555555555555/" + "c" * 64  # the node is in a pod itself
        paths = (f"kubepods/pod{POD}/{APP}", f"kubepods/pod{POD}/{OTHER}")
        paths += ("system.slice/containerd.service", "system.slice/ssh.service")
        self.log.add([NewCgroup(n, f"{above}/{path}") for n, path in enumerate(paths, APP_CGROUP)], 0)

    def ends(self, *pids):
        self.exits |= {pid: Exited(Task(pid, pid, APP_CGROUP), "app") for pid in pids}

    def thread_exit(self, pid, since):
        return self.exits.get(pid)

    process_exit = thread_exit

    def parent_at_exit(self, pid, since):
        return SHELL if pid == KILL else None

    def sent(self, at, sender, number, target):
        return Sent(at, self.exits[sender].task, number, target, "app", False)

    def after(self, *records):
        self.log.add(list(records), 100)
        return self.log.of(APP, 101)


def death(at, pid, was_killed):
    return Reaped(at, Task(pid, pid, APP_CGROUP), was_killed)


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path)


def test_a_strangers_kill_is_not_an_exit_with_137(node):
    signals = node.after(node.sent(99, KILL, 9, INIT), death(99.003, INIT, True))
    [sent] = signals.sent
    assert (sent.sender.command, sent.sender.parent, sent.sender.cgroup) == ("kill", "sh", "/system.slice/ssh.service")
    assert sent.to_init and signals.init_was_killed and signals.is_complete and not node.stops


def test_an_exit_is_proven_by_the_death_alone(node):
    signals = node.after(death(90, CHILD, True), death(99, INIT, False))
    assert (signals.sent, signals.ended_at, signals.init_was_killed, signals.is_complete) == ((), 99, False, True)


def test_the_runtimes_stop_signal_is_announced_once(node):
    signals = node.after(node.sent(96, RUNC, 15, INIT), node.sent(99, RUNC, 9, INIT), death(99.002, INIT, True))
    assert node.stops == [(POD, APP)]
    assert [(sent.number, sent.sender.is_runtime) for sent in signals.sent] == [(15, True), (9, True)]


@pytest.mark.parametrize(
    ("name", "parent", "cgroup"),
    [("3", "crio", SSH_CGROUP), ("youki", "containerd-shim", SSH_CGROUP), (None, None, RUNTIME_CGROUP)],
    ids=["crun", "another runtime", "gone without a record"],
)
def test_the_runtime_is_known_by_its_parent_or_its_service(node, name, parent, cgroup):
    stop = Sent(96, Task(KILL, KILL, cgroup), 15, INIT, "app", False)
    node.exits |= {pid: word and Exited(stop.sender, word) for pid, word in ((KILL, name), (SHELL, parent))}
    assert node.after(stop, death(99, INIT, False)).sent[0].sender.is_runtime


def test_leftovers_in_a_shared_pid_namespace_are_not_the_first_process(node):
    signals = node.after(death(98.8, INIT, False), node.sent(99, RUNC, 9, CHILD), death(99.002, CHILD, True))
    assert (signals.ended_at, signals.init_was_killed, signals.sent[0].to_init) == (98.8, False, False)


def test_the_end_of_an_exec_is_not_that_of_a_running_container(node):
    (node.folder / APP).mkdir()
    (node.folder / APP / "cgroup.procs").write_text(f"{INIT}\n")
    assert node.after(death(99, CHILD, False)).ended_at is None


def test_a_target_is_found_once_it_has_ended(node):
    del node.exits[INIT]
    assert node.after(node.sent(70, RUNC, 15, INIT)).sent == ()
    node.ends(INIT)
    assert [(sent.number, sent.to_init) for sent in node.after(death(99, INIT, False)).sent] == [(15, True)]


def test_a_containers_own_signals_do_not_push_out_a_strangers(node):
    node.after(node.sent(50, KILL, 15, INIT))
    for at in range(60, 90):
        node.after(node.sent(at, INIT, 9, CHILD))
    signals = node.after(death(99, INIT, False))
    assert signals.sent[0].sender.command == "kill" and len(signals.sent) < 20


@pytest.mark.parametrize("doubt", ["lost", "flood", "unknown target", "older than the tracer", "never seen"])
def test_a_missing_signal_proves_nothing_where_one_can_have_been_missed(tmp_path, doubt):
    node = Node(tmp_path, older=doubt == "older than the tracer")
    end = death(30, INIT, False)
    records = {
        "lost": [Lost(), end],
        "flood": [*[node.sent(29.9, INIT, 15, CHILD)] * 50, end],
        "unknown target": [node.sent(29.9, KILL, 9, 1234), end],
        "older than the tracer": [end],
        "never seen": [],
    }
    assert not node.after(*records[doubt]).is_complete
