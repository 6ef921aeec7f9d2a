"""Keeps released names importable from where they were released. Nothing in podthaw itself uses them."""

import importlib
import pkgutil
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

# A released module, and the modules that hold its names today.
MOVED: dict[str, tuple[str, ...]] = {
    "podthaw.kernel.archive": ("podthaw.recording.archive",),
    "podthaw.kernel.capture": ("podthaw.recording.capture",),
    "podthaw.kernel.recording": ("podthaw.recording.format",),
    "podthaw.kernel.saved": ("podthaw.recording.saved",),
    "podthaw.kube.mirror": ("podthaw.kube.watch_cache",),
    "podthaw.rules.budget": ("podthaw.rules.usage.budget",),
    "podthaw.rules.burn": ("podthaw.rules.usage.burn",),
    "podthaw.rules.case": ("podthaw.rules.stuck.case",),
    "podthaw.rules.changes": ("podthaw.rules.usage.changes", "podthaw.rules.usage.figure"),
    "podthaw.rules.diagnosis": (
        "podthaw.rules.stuck.diagnosis",
        "podthaw.rules.stuck.causes.table",
        "podthaw.rules.stuck.case",
    ),
    "podthaw.rules.evidence": ("podthaw.rules.stuck.evidence",),
    "podthaw.rules.history": ("podthaw.rules.usage.history",),
    "podthaw.rules.kernel_causes": (
        "podthaw.rules.stuck.causes.freezer",
        "podthaw.rules.stuck.causes.blocked_io",
        "podthaw.rules.stuck.causes.traced",
        "podthaw.rules.stuck.causes.unreaped",
        "podthaw.rules.stuck.causes.starved",
        "podthaw.rules.stuck.causes.core_dump",
    ),
    "podthaw.rules.kubelet_causes": (
        "podthaw.rules.stuck.causes.hook_running",
        "podthaw.rules.stuck.causes.not_killed",
        "podthaw.rules.stuck.causes.network_teardown",
        "podthaw.rules.stuck.causes.runtime_stuck",
        "podthaw.rules.stuck.causes.volume_unmount",
        "podthaw.rules.stuck.causes.finalizer",
        "podthaw.rules.stuck.causes.node_unreachable",
    ),
    "podthaw.rules.policy": ("podthaw.rules.actions.policy", "podthaw.rules.actions.limits"),
    "podthaw.rules.processes": ("podthaw.rules.usage.processes",),
    "podthaw.rules.rates": ("podthaw.rules.usage.rates",),
    "podthaw.rules.steps": ("podthaw.rules.stuck.steps",),
    "podthaw.rules.usage": ("podthaw.rules.usage.status",),
    "podthaw.rules.verdict": ("podthaw.rules.usage.verdict",),
    "podthaw_cli.capture": ("podthaw_cli.commands.capture",),
    "podthaw_cli.check": ("podthaw_cli.commands.check",),
    "podthaw_cli.cluster": ("podthaw_cli.sources.cluster",),
    "podthaw_cli.flamegraph": ("podthaw_cli.render.flamegraph",),
    "podthaw_cli.inspection": ("podthaw_cli.commands.inspect",),
    "podthaw_cli.live": ("podthaw_cli.commands.live",),
    "podthaw_cli.live_rows": ("podthaw_cli.render.live_rows",),
    "podthaw_cli.output": ("podthaw_cli.render.output",),
    "podthaw_cli.records": ("podthaw_cli.sources.records",),
    "podthaw_cli.replay": ("podthaw_cli.sources.replay",),
    "podthaw_cli.selector": ("podthaw_cli.sources.selector",),
    "podthaw_cli.snapshots": ("podthaw_cli.commands.snapshots",),
    "podthaw_cli.source": ("podthaw_cli.sources.source",),
    "podthaw_cli.tables": ("podthaw_cli.render.tables",),
    "podthaw_cli.top": ("podthaw_cli.commands.top",),
    "podthaw_cli.why": ("podthaw_cli.commands.why",),
    "podthaw_operator.daemonset": ("podthaw_operator.deploy.daemonset",),
    "podthaw_operator.deployer": ("podthaw_operator.deploy.deployer",),
    "podthaw_operator.docket": ("podthaw_operator.stuck.queue",),
    "podthaw_operator.opener": ("podthaw_operator.stuck.opener",),
    "podthaw_operator.probes": ("podthaw.rules.lifecycle.probes",),
    "podthaw_operator.shelf": ("podthaw_operator.stuck.retention",),
    "podthaw_sidecar.casework": ("podthaw_sidecar.stuck_pods",),
    "podthaw_sidecar.inspection": ("podthaw_sidecar.inspection.profiler",),
    "podthaw_sidecar.inspector": ("podthaw_sidecar.inspection.inspector",),
    "podthaw_sidecar.kubelet": ("podthaw_sidecar.evidence.kubelet",),
    "podthaw_sidecar.metrics": ("podthaw_sidecar.publishing.metrics",),
    "podthaw_sidecar.node": ("podthaw_sidecar.sampling.node",),
    "podthaw_sidecar.node_publisher": ("podthaw_sidecar.publishing.node",),
    "podthaw_sidecar.perf": ("podthaw_sidecar.inspection.perf",),
    "podthaw_sidecar.pod_publisher": ("podthaw_sidecar.publishing.pods",),
    "podthaw_sidecar.release": ("podthaw_sidecar.remediation.release",),
    "podthaw_sidecar.sampler": ("podthaw_sidecar.sampling.sampler",),
    "podthaw_sidecar.snapshots": ("podthaw_sidecar.publishing.snapshots",),
    "podthaw_sidecar.witness": ("podthaw_sidecar.evidence.observer",),
}
# A released module, its name, and what that is today.
RENAMED: dict[str, dict[str, str]] = {
    "podthaw.api.stuck": {
        "Verdict": "podthaw.api.stuck:Safety",
        "NODE_ACTIONS": "podthaw.rules.actions.table:NODE_ACTIONS",
    },
    "podthaw.kernel.tasks": {
        "Wait": "podthaw.kernel.tasks:WaitSample",
        "find_zombies": "podthaw.kernel.scan:find_zombies",
    },
    "podthaw.kube.mirror": {"Mirror": "podthaw.kube.watch_cache:WatchCache"},
    "podthaw.rules.waits": {"Wait": "podthaw.rules.waits:WaitKind"},
    "podthaw_operator.docket": {"Docket": "podthaw_operator.stuck.queue:WorkQueue"},
    "podthaw_operator.shelf": {
        "shelve": "podthaw_operator.stuck.retention:retire",
        "shelved": "podthaw_operator.stuck.retention:retired",
    },
    "podthaw_sidecar.casework": {"Casework": "podthaw_sidecar.stuck_pods:StuckPods"},
    "podthaw_sidecar.metrics": {"Series": "podthaw.rules.usage.figure:Metric"},
    "podthaw_sidecar.witness": {"Witness": "podthaw_sidecar.evidence.observer:Observer"},
}


def _give_old_names(module: ModuleType) -> None:
    """On first use, so that a module that still exists loads no more than it did."""
    old = module.__name__

    def homes() -> list[ModuleType]:
        return [importlib.import_module(name) for name in MOVED.get(old, ())]

    def public_names() -> list[str]:
        names = {name for home in (module, *homes()) for name in vars(home)} | RENAMED.get(old, {}).keys()
        return sorted(name for name in names if not name.startswith("_"))

    def find(name: str) -> Any:
        if name == "__all__":
            return public_names()
        if today := RENAMED.get(old, {}).get(name):
            return pkgutil.resolve_name(today)
        # `from package import submodule` asks here first, perhaps while one of the homes is itself being imported.
        is_submodule = PathFinder.find_spec(f"{old}.{name}", vars(module).get("__path__", [])) is not None
        for home in () if name.startswith("__") or is_submodule else homes():
            if hasattr(home, name):
                return getattr(home, name)
        raise AttributeError(f"module {old!r} has no attribute {name!r}")

    vars(module).update(__getattr__=find, __dir__=lambda: {*vars(module), *public_names()})


class _OldModule:
    """Loads a released module, with what still stands at its path if anything does."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)  # such as get_source, for tracebacks

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        if self._loader:
            self._loader.exec_module(module)
        elif len(MOVED[name]) == 1 and name not in RENAMED:
            sys.modules[name] = importlib.import_module(MOVED[name][0])  # the very same, so that patching it works
            return
        _give_old_names(module)


class Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in MOVED and name not in RENAMED:
            return None
        spec = PathFinder.find_spec(name, path) or ModuleSpec(name, None)
        loader: Any = _OldModule(spec.loader)
        spec.loader = loader
        return spec
