"""podthaw as it is installed in a cluster, the objects that this release installs, and calls to kubectl and helm."""

import json
import subprocess
from importlib import resources
from typing import NamedTuple

import yaml

from podthaw.api.crds import DEFINITIONS, custom_resource_definition
from podthaw.api.kinds import (
    DEFAULT_MODE_VARIABLE,
    DEPLOYMENT,
    NAMESPACES,
    OPERATOR_NAME,
    ROLE_BINDING,
    SIDECAR_NAME,
    operator_container,
)
from podthaw.api.record import NAMESPACE, Json
from podthaw.errors import UnusableInput
from podthaw.kube.client import is_allowed
from podthaw_cli.backends.cluster import Cluster
from podthaw_cli.scope import Scope

# Earlier releases installed these, and kubectl apply leaves them behind.
RETIRED_OBJECTS = [
    {
        "apiVersion": ROLE_BINDING.api_version,
        "kind": kind,
        "metadata": {"name": SIDECAR_NAME, "namespace": "kube-node-lease"},
    }
    for kind in ("RoleBinding", "Role")
]


def _run(command: list[str], stdin: bytes, purpose: str, seconds: float | None = None) -> bytes:
    try:
        result = subprocess.run(command, input=stdin, capture_output=True, check=False, timeout=seconds)
    except subprocess.TimeoutExpired:
        raise UnusableInput(f"cannot {purpose}: there was no answer in {seconds:.0f} s") from None
    except OSError as error:
        raise UnusableInput(f"cannot {purpose}: it needs {command[0]} ({error.strerror})") from error
    if result.returncode:
        raise UnusableInput(f"cannot {purpose}: {result.stderr.decode(errors='replace').strip()[-300:]}")
    return result.stdout


def _connection_flags(scope: Scope, context: str, user: str, group: str) -> list[str]:
    """Passes on the command's own cluster and user. The other arguments are the tool's names for those flags."""
    given = [("kubeconfig", scope.kubeconfig), (context, scope.context), (user, scope.as_user)]
    given += [(group, name) for name in scope.as_groups]
    return [f"--{flag}={value}" for flag, value in given if value]


def kubectl_command(scope: Scope, *arguments: str) -> list[str]:
    flags = _connection_flags(scope, "context", "as", "as-group")
    if scope.as_uid:
        flags.append(f"--as-uid={scope.as_uid}")
    return ["kubectl", *flags, *arguments]


def kubectl(scope: Scope, *arguments: str, purpose: str, stdin: bytes = b"", seconds: float | None = None) -> bytes:
    """`purpose` completes "cannot ..." in the error."""
    return _run(kubectl_command(scope, *arguments), stdin, purpose, seconds)


def helm(scope: Scope, *arguments: str, purpose: str) -> bytes:
    flags = _connection_flags(scope, "kube-context", "kube-as-user", "kube-as-group")
    return _run(["helm", *flags, *arguments], b"", purpose)


class HelmRelease(NamedTuple):
    name: str
    namespace: str


class InstalledOperator(NamedTuple):
    image: str
    default_mode: str | None
    pod_spec: Json
    helm_release: HelmRelease | None


def installed_operator(cluster: Cluster) -> InstalledOperator | None:
    deployment = cluster.client.get(DEPLOYMENT, OPERATOR_NAME, cluster.home)
    if deployment is None:
        return None
    pod_spec = deployment["spec"]["template"]["spec"]
    container = operator_container(pod_spec)
    variables = {variable["name"]: variable.get("value") for variable in container.get("env", ())}
    annotations = deployment["metadata"].get("annotations", {})
    release = None
    if "meta.helm.sh/release-name" in annotations:
        release = HelmRelease(annotations["meta.helm.sh/release-name"], annotations["meta.helm.sh/release-namespace"])
    return InstalledOperator(container["image"], variables.get(DEFAULT_MODE_VARIABLE), pod_spec, release)


def require_cluster_admin(cluster: Cluster, command: str) -> None:
    """Call it before any change, so that a refusal leaves nothing half done."""
    if not is_allowed(cluster.client, group="*", resource="*", verb="*"):
        raise UnusableInput(f"access denied: {command} takes the role cluster-admin")


def shipped_objects(home: str) -> list[Json]:
    """The objects of manifests/install.yaml, moved into the namespace `home`."""
    text = resources.files("podthaw_cli").joinpath("objects.yaml").read_text()
    objects = json.loads(json.dumps(list(yaml.safe_load_all(text))).replace(NAMESPACE, home))
    # A namespace of the user's own choice is theirs to label and to delete.
    objects = [document for document in objects if document["kind"] != NAMESPACES.name or home == NAMESPACE]
    return [*map(custom_resource_definition, DEFINITIONS), *objects]


def as_manifest(objects: list[Json]) -> bytes:
    return json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}).encode()
