"""Reads kubeconfig files and runs their credential plugins as kubectl does.

The kubernetes package does neither: it merges files by other rules, and when a plugin fails it logs that and goes on
with no credentials.
"""

import base64
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import yaml

from podthaw.api.record import Json, parse_time
from podthaw.errors import UnusableInput
from podthaw.masking import mask
from podthaw.text import clip

# For each kind of entry, the fields that hold a path relative to the kubeconfig.
_PATH_FIELDS = {
    "cluster": ("certificate-authority",),
    "user": ("client-certificate", "client-key", "tokenFile"),
    "context": (),
}
_EXTENSION = "client.authentication.k8s.io/exec"
_CLUSTER_FIELDS = ("server", "tls-server-name", "insecure-skip-tls-verify", "certificate-authority-data", "proxy-url")


class KubeContext(NamedTuple):
    cluster: Json
    user: Json
    namespace: str | None
    cluster_name: str = ""
    user_name: str = ""
    name: str = ""


def kubeconfig_paths(explicit: str | None) -> list[Path]:
    """Missing files in KUBECONFIG are skipped. A file that is given with a flag must exist."""
    if explicit and (os.path.exists(explicit) or os.pathsep not in explicit):
        return [Path(explicit).expanduser()]
    names = explicit or os.environ.get("KUBECONFIG") or "~/.kube/config"
    return [path for name in names.split(os.pathsep) if name and (path := Path(name).expanduser()).exists()]


def _with_absolute_paths(kind: str, entry: Json, folder: Path) -> Json:
    entry = {key: value for key, value in entry.items() if value not in (None, "")}
    entry |= {key: str(folder / entry[key]) for key in _PATH_FIELDS[kind] if key in entry}
    if os.sep in (command := entry.get("exec", {}).get("command", "")):  # a bare name is looked up in PATH
        entry["exec"] = entry["exec"] | {"command": str(folder / command)}
    return entry


def load_context(files: list[Path], context: str | None) -> KubeContext:
    """The first file that sets the current context wins, and so does the first that has an entry of some name."""
    entries: dict[tuple[str, str], Json] = {}
    for path in files:
        document = yaml.safe_load(path.read_bytes()) or {}
        if not isinstance(document, dict):
            raise ValueError(f"{path} is not a kubeconfig")
        context = context or document.get("current-context")
        for kind in _PATH_FIELDS:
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
    user_name = str(chosen.get("user", ""))
    user = entries.get(("user", user_name), {})
    return KubeContext(cluster, user, namespace and str(namespace), str(chosen["cluster"]), user_name, str(context))


class Credential(NamedTuple):
    user: Json  # as a kubeconfig would hold it
    expires_at: float


def _cluster_info(cluster: Json) -> Json:
    info = {key: cluster[key] for key in _CLUSTER_FIELDS if key in cluster}
    if "certificate-authority" in cluster:
        certificate = Path(cluster["certificate-authority"]).read_bytes()
        info["certificate-authority-data"] = base64.b64encode(certificate).decode()
    config = next((e.get("extension") for e in cluster.get("extensions", ()) if e.get("name") == _EXTENSION), None)
    return info | {"config": config}


def _credential(output: bytes) -> Credential:
    # {"kind": "ExecCredential", "status": {"token": "…", "expirationTimestamp": "2026-01-05T10:00:00Z"}}
    status = json.loads(output)["status"]
    user = {"token": status["token"]} if status.get("token") else {}
    if status.get("clientCertificateData") or not user:
        for key, field in (("client-certificate-data", "clientCertificateData"), ("client-key-data", "clientKeyData")):
            user[key] = base64.b64encode(status[field].encode()).decode()
    expiry = status.get("expirationTimestamp")
    return Credential(user, parse_time(expiry) if expiry else float("inf"))


def run_credential_plugin(plugin: Json, cluster: Json) -> Credential:
    """On a terminal the plugin may prompt. Elsewhere the end of its stderr goes into our error message."""
    interactive = plugin.get("interactiveMode") != "Never" and sys.stdin is not None and sys.stdin.isatty()
    spec: Json = {"interactive": interactive}
    if plugin.get("provideClusterInfo"):
        spec["cluster"] = _cluster_info(cluster)
    request = {"apiVersion": plugin.get("apiVersion"), "kind": "ExecCredential", "spec": spec}
    environment = {entry["name"]: str(entry["value"]) for entry in plugin.get("env") or ()}
    name = f"the kubeconfig's credential plugin {plugin.get('command')}"
    try:
        result = subprocess.run(
            [plugin.get("command", ""), *map(str, plugin.get("args") or ())],
            env=os.environ | environment | {"KUBERNETES_EXEC_INFO": json.dumps(request)},
            stdin=None if interactive else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=None if sys.stderr.isatty() else subprocess.PIPE,
            check=False,
        )
    except OSError as error:
        raise UnusableInput(f"cannot run {name}: {error.strerror}. {plugin.get('installHint') or ''}") from error
    if result.returncode:
        lines = mask((result.stderr or b"").decode(errors="replace")).strip().splitlines()
        problem = f"{name} failed with status {result.returncode}"
        if lines:
            problem += f": {clip(' '.join(lines[-3:]), 400)}"
        raise UnusableInput(problem)
    try:
        return _credential(result.stdout)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise UnusableInput(f"{name} printed no token or certificate") from error
