"""Chooses the cluster and the user from kubeconfig files by kubectl's rules, which the Python client does not follow."""

import os
from pathlib import Path
from typing import NamedTuple

import yaml

from podthaw.api.record import Json

_PATHS = {
    "cluster": ("certificate-authority",),
    "user": ("client-certificate", "client-key", "tokenFile"),
    "context": (),
}


class Choice(NamedTuple):
    cluster: Json
    user: Json
    namespace: str | None


def files_named(explicit: str | None) -> list[Path]:
    """Those of KUBECONFIG that are missing are passed over. One that is named with a flag must be there."""
    if explicit and (os.path.exists(explicit) or os.pathsep not in explicit):
        return [Path(explicit).expanduser()]
    names = explicit or os.environ.get("KUBECONFIG") or "~/.kube/config"
    return [path for name in names.split(os.pathsep) if name and (path := Path(name).expanduser()).exists()]


def _with_absolute_paths(kind: str, entry: Json, folder: Path) -> Json:
    entry = {key: value for key, value in entry.items() if value not in (None, "")}
    entry |= {key: str(folder / entry[key]) for key in _PATHS[kind] if key in entry}
    if os.sep in (command := entry.get("exec", {}).get("command", "")):  # a bare name is looked up in PATH
        entry["exec"] = entry["exec"] | {"command": str(folder / command)}
    return entry


def choose(files: list[Path], context: str | None) -> Choice:
    """The first file that sets the current context wins, and so does the first that has an entry of some name."""
    entries: dict[tuple[str, str], Json] = {}
    for path in files:
        document = yaml.safe_load(path.read_bytes()) or {}
        if not isinstance(document, dict):
            raise ValueError(f"{path} is not a kubeconfig")
        context = context or document.get("current-context")
        for kind in _PATHS:
            for named in document.get(f"{kind}s") or ():
                entry = _with_absolute_paths(kind, named.get(kind) or {}, path.absolute().parent)
                entries.setdefault((kind, str(named.get("name"))), entry)
    if not context:
        raise ValueError("it sets no current-context" if files else "there is no such file")
    if (chosen := entries.get(("context", str(context)))) is None:
        raise ValueError(f"it has no context {context}")
    if "server" not in (cluster := entries.get(("cluster", str(chosen.get("cluster"))), {})):
        raise ValueError(f"the context {context} names no cluster with a server")
    namespace = chosen.get("namespace")
    return Choice(cluster, entries.get(("user", str(chosen.get("user"))), {}), namespace and str(namespace))
