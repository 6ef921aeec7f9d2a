"""The kubelet's settings, as it merges them: its defaults, its config file, the drop-ins, and last its flags."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from podthaw.kube.pod_spec import parse_quantity
from podthaw.node import parse
from podthaw.node.scan import scan_processes
from podthaw.node.tree import Tree, node_root

# A config that sets evictionHard replaces all of these, unless it sets mergeDefaultEvictionSettings.
_DEFAULT_HARD = {
    "memory.available": "100Mi",
    "nodefs.available": "10%",
    "nodefs.inodesFree": "5%",
    "imagefs.available": "15%",
    "imagefs.inodesFree": "5%",
}
# k3s runs the kubelet in its own process, with arguments that show nowhere.
_K3S_HARD = {"nodefs.available": "5%", "imagefs.available": "5%"}
_K3S_DROP_INS = "/var/lib/rancher/k3s/agent/etc/kubelet.conf.d"
_FLAG_FIELDS = {"container-log-max-size": "containerLogMaxSize", "container-log-max-files": "containerLogMaxFiles"}
_MAX_DROP_INS = 64
_SEARCH_SECONDS = 120


class KubeletConfig(NamedTuple):
    hard: Mapping[str, str] = _DEFAULT_HARD
    soft: Mapping[str, str] = {}
    root_dir: str = "/var/lib/kubelet"
    logs_dir: str = "/var/log/pods"
    max_log_bytes: int = 50 << 20  # of one container, in all its files
    is_assumed: bool = True  # it could not be read

    def threshold(self, signals: Sequence[str], capacity: int) -> tuple[int, str]:
        """The first of the signals' thresholds to be reached, and how it is set. 0% and 100% turn one off."""
        found = [(0, "")]
        for settings, note in ((self.hard, ""), (self.soft, ", soft")):
            for signal in signals:
                value = settings.get(signal, "100%")
                amount = parse_quantity(value.removesuffix("%"))
                if amount and value != "100%":
                    amount = amount * capacity / 100 if value.endswith("%") else amount
                    found.append((int(amount), f"{signal}<{value}{note}"))
        return max(found)


def _flags(arguments: Sequence[str]) -> dict[str, str]:
    """From `--config=/etc/kubelet.yaml --eviction-hard nodefs.available<5%,imagefs.available<1Gi`."""
    flags: dict[str, str] = {}
    for argument, following in zip(arguments, [*arguments[1:], ""], strict=False):
        if argument.startswith("--"):
            name, has_value, value = argument[2:].partition("=")
            value = (value if has_value else following).strip("\"'")
            is_repeated_map = name in flags and name in ("eviction-hard", "eviction-soft")
            flags[name] = f"{flags[name]},{value}" if is_repeated_map else value
    return flags


def _document(tree: Tree, path: str) -> dict[str, Any]:
    import yaml  # on use: it is needed once for each start of the kubelet

    try:
        document = yaml.safe_load(tree.glance(path) or b"")
    except yaml.YAMLError as error:
        raise ValueError(path) from error
    if not isinstance(document, dict):
        raise ValueError(path)
    return document


def _drop_ins(tree: Tree, folder: str) -> list[str]:
    found = [f"{top}/{name}" for top, _, names in os.walk(tree.prefix + folder) for name in names]
    return sorted(path.removeprefix(tree.prefix) for path in found if path.endswith(".conf"))[:_MAX_DROP_INS]


def _merged(tree: Tree, root: str, flags: Mapping[str, str], default_hard: Mapping[str, str]) -> dict[str, Any]:
    config = _document(tree, f"{root}/{flags['config'].lstrip('/')}") if flags.get("config") else {}
    if config.get("evictionHard") is None:
        config["evictionHard"] = default_hard
    elif config.get("mergeDefaultEvictionSettings"):
        config["evictionHard"] = {**default_hard, **config["evictionHard"]}
    if folder := flags.get("config-dir"):
        for path in _drop_ins(tree, f"{root}/{folder.lstrip('/')}"):
            for key, value in _document(tree, path).items():
                are_maps = isinstance(value, dict) and isinstance(config.get(key), dict)
                config[key] = config[key] | value if are_maps else value
    for flag, key in (("eviction-hard", "evictionHard"), ("eviction-soft", "evictionSoft")):
        if flag in flags:
            config[key] = dict(pair.replace(" ", "").split("<") for pair in flags[flag].split(",") if pair)
    return config | {key: flags[flag] for flag, key in _FLAG_FIELDS.items() if flag in flags}


def _thresholds(settings: Mapping[str, object] | None) -> dict[str, str]:
    return {signal: str(value)[:20] for signal, value in dict(settings or {}).items() if value is not None}


def read_config(tree: Tree, pid: int, command: str) -> KubeletConfig:
    """The files are read as the kubelet sees them, since it may run in a container."""
    root = f"proc/{pid}/root" if tree.prefix == "/" else node_root(tree.prefix).removeprefix(tree.prefix) + "."
    arguments = os.fsdecode(tree.glance(f"proc/{pid}/cmdline") or b"").split("\0")
    flags = _flags(arguments)
    if path := flags.get("kubelet-args-file"):  # MicroK8s
        flags = _flags(os.fsdecode(tree.glance(f"{root}{path}") or b"").split())
    is_k3s = command.startswith("k3s")
    if is_k3s:
        flags = {"config-dir": _K3S_DROP_INS}
    usual = KubeletConfig(root_dir=flags.get("root-dir") or KubeletConfig().root_dir)
    try:
        config = _merged(tree, root, flags, _K3S_HARD if is_k3s else _DEFAULT_HARD)
        log_bytes = parse_quantity(config.get("containerLogMaxSize") or "10Mi") or 10 << 20
        return KubeletConfig(
            _thresholds(config["evictionHard"]),
            _thresholds(config.get("evictionSoft")),
            usual.root_dir,
            str(config.get("podLogsDir") or usual.logs_dir),
            int(log_bytes) * int(config.get("containerLogMaxFiles") or 5),
            is_assumed=is_k3s or not flags,
        )
    except (ValueError, TypeError):
        return usual


class KubeletConfigReader:
    """Reads the settings once for each start of the kubelet. While none runs, the last ones stand."""

    def __init__(self) -> None:
        self._config = KubeletConfig()
        self._kubelet: tuple[int, int | None] | None = None  # its PID and its start
        self._search_at = float("-inf")

    def read(self, tree: Tree, now: float) -> KubeletConfig:
        if self._kubelet and self._kubelet == self._identity(tree, self._kubelet[0]):
            return self._config
        if self._kubelet or now >= self._search_at:
            self._search_at = now + (10 if self._kubelet else _SEARCH_SECONDS)
            kubelet = next((daemon for daemon in scan_processes(tree).daemons if daemon.is_kubelet), None)
            self._kubelet = self._identity(tree, kubelet.pid) if kubelet else None
            if kubelet:
                self._config = read_config(tree, kubelet.pid, kubelet.command)
        return self._config

    @staticmethod
    def _identity(tree: Tree, pid: int) -> tuple[int, int | None]:
        stat = parse.stat(tree.glance(f"proc/{pid}/stat"), tree.page_size)
        return pid, stat.start_ticks if stat else None
