"""Runs a kubeconfig's credential plugin. The Python client's runner logs a failure, and goes on with no credentials."""

import base64
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from podthaw.api.record import Json, parse_time
from podthaw.errors import UnusableInput
from podthaw.masking import mask
from podthaw.rules.text import clip

_EXTENSION = "client.authentication.k8s.io/exec"
_CLUSTER_FIELDS = ("server", "tls-server-name", "insecure-skip-tls-verify", "certificate-authority-data", "proxy-url")


class Credential(NamedTuple):
    user: Json  # as a kubeconfig would hold it
    expires_at: float


def _cluster_info(cluster: Json) -> Json:
    info = {key: cluster[key] for key in _CLUSTER_FIELDS if key in cluster}
    if "certificate-authority" in cluster:
        info["certificate-authority-data"] = base64.b64encode(
            Path(cluster["certificate-authority"]).read_bytes()
        ).decode()
    config = next((e.get("extension") for e in cluster.get("extensions", ()) if e.get("name") == _EXTENSION), None)
    return info | {"config": config}


def _credential(output: bytes) -> Credential:
    status = json.loads(output)["status"]
    user = {"token": status["token"]} if status.get("token") else {}
    if status.get("clientCertificateData") or not user:
        for key, field in (("client-certificate-data", "clientCertificateData"), ("client-key-data", "clientKeyData")):
            user[key] = base64.b64encode(status[field].encode()).decode()
    expiry = status.get("expirationTimestamp")
    return Credential(user, parse_time(expiry) if expiry else float("inf"))


def run_plugin(plugin: Json, cluster: Json) -> Credential:
    """On a terminal it may prompt. Elsewhere its last words become our one line."""
    interactive = plugin.get("interactiveMode") != "Never" and sys.stdin is not None and sys.stdin.isatty()
    spec = {"interactive": interactive} | (
        {"cluster": _cluster_info(cluster)} if plugin.get("provideClusterInfo") else {}
    )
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
        said = clip(" ".join(lines[-3:]), 400)
        raise UnusableInput(f"{name} failed with status {result.returncode}{said and f': {said}'}")
    try:
        return _credential(result.stdout)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise UnusableInput(f"{name} printed no token or certificate") from error
