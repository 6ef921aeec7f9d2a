"""How often a PodUsage is wrong. The real sampler and publisher run on a simulated clock, as one of so many nodes with
the default budget. Each of 30 pods takes a new level of CPU about once a minute, log-normal around its own mean with a
sigma of 0.5, and doubles or halves its memory about once in 20 minutes. All were published at the start. After five
minutes, each PodUsage is held against the truth every 15 s for a quarter of an hour."""

import random
import tempfile
from collections import Counter, deque
from statistics import fmean

from podthaw.api.record import from_json
from podthaw.api.usage import UsageStatus
from podthaw_cli.freshness import is_behind, is_stale
from tests.support.simulation import MIB, SimulatedNode


def _is_off(shown, true):
    return shown is None or max(shown, true) >= 2 * min(shown, true)


def _run(node):
    chance, pods = random.Random(0), {f"pod-{number}": node.pod(f"pod-{number}") for number in range(30)}
    means, recent = {name: chance.choice([30, 60, 120]) for name in pods}, {name: deque(maxlen=15) for name in pods}
    for name, pod in pods.items():
        pod.main.millicores, pod.main.memory = means[name], 128 * MIB

    def change():
        for name, pod in pods.items():
            if chance.random() < 1 / 60:
                pod.main.millicores = round(means[name] * chance.lognormvariate(0, 0.5))
            if chance.random() < 1 / 1200:
                pod.main.memory = 384 * MIB - pod.main.memory
            recent[name].append(pod.main.millicores)

    node.context.budget.per_second = 100
    node.run(20, change)
    node.configure()
    for entry in node.publisher._entries.values():  # as if they had been written under that budget
        entry.heartbeat_at = node.now + chance.uniform(0, node.publisher.heartbeat_seconds)
    node.run(300, change)
    counts, writes = Counter(), node.api.writes
    for _ in range(60):
        node.run(15, change)
        for name, pod in pods.items():
            status = from_json(node.api.statuses[name], UsageStatus)
            cpu = _is_off(status.cpu.millicores, fmean(recent[name]))
            memory = _is_off(status.memory.working_set_bytes, pod.main.memory)
            marked = is_behind(status, node.wall) or is_stale(status, node.wall)
            counts.update(all=1, cpu=cpu, memory=memory, unmarked=(cpu or memory) and not marked)
    shares = {key: f"{100 * number / counts['all']:.1f}%" for key, number in counts.items()}
    return shares, (node.api.writes - writes) / 900


def measure():
    for nodes in (50, 200, 1000):
        with tempfile.TemporaryDirectory() as folder, SimulatedNode(folder, mebibytes=0, nodes=nodes) as node:
            shares, rate = _run(node)
        yield (
            f"{nodes:,} nodes",
            f"off by 2 times or more: CPU {shares['cpu']}, memory {shares['memory']}, either and not marked "
            f"{shares['unmarked']}; {rate * nodes:.1f} writes/s in the cluster",
            "18 writes/s",
        )
