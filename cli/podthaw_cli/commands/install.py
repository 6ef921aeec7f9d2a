"""`podthaw install`, which also upgrades."""

import time
from typing import cast

from podthaw.api.config import CONFIG_NAME, Mode, config_of
from podthaw.api.health import OPERATOR_LEASE
from podthaw.api.kinds import (
    CONFIG,
    DAEMON_SET,
    DEFAULT_MODE_VARIABLE,
    DEPLOYMENT,
    LEASE,
    OPERATOR_NAME,
    POD,
    SIDECAR_NAME,
    is_rolled_out,
    operator_container,
)
from podthaw.api.record import Json
from podthaw.errors import UnusableInput
from podthaw.text import count
from podthaw_cli.backends.cluster import Cluster
from podthaw_cli.backends.installation import (
    RETIRED_OBJECTS,
    as_manifest,
    installed_operator,
    kubectl,
    require_cluster_admin,
    shipped_objects,
)
from podthaw_cli.render.output import notify, say
from podthaw_cli.scope import Scope

_OPERATOR_SELECTOR = "app.kubernetes.io/name=podthaw,app.kubernetes.io/component=operator"
_IMAGE_FAILURES = ("ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")


def _objects(home: str, image: str, default_mode: str | None, pull_secrets: list[Json]) -> list[Json]:
    objects = shipped_objects(home)
    pod_spec = next(o for o in objects if o["kind"] == DEPLOYMENT.name)["spec"]["template"]["spec"]
    container = operator_container(pod_spec)
    container["image"] = image
    if default_mode:
        container["env"].append({"name": DEFAULT_MODE_VARIABLE, "value": default_mode})
    if pull_secrets:
        pod_spec["imagePullSecrets"] = pull_secrets
    return objects


def _image_failure(cluster: Cluster, image: str) -> str | None:
    for pod in cluster.client.items(POD, cluster.home, labelSelector=_OPERATOR_SELECTOR):
        if operator_container(pod["spec"])["image"] != image:
            continue
        for status in pod.get("status", {}).get("containerStatuses", ()):
            waiting = status.get("state", {}).get("waiting", {})
            if waiting.get("reason") in _IMAGE_FAILURES:
                return str(waiting.get("message") or waiting["reason"])
    return None


def _old_operator_holds_the_lease(cluster: Cluster) -> bool:
    """Until that Lease expires, the DaemonSet is as the old operator made it, and may have to be rolled out again."""
    lease = cluster.client.get(LEASE, OPERATOR_LEASE, cluster.home)
    identity = lease["spec"].get("holderIdentity", "") if lease else ""
    holder = identity.partition("_")[0]  # its pod's name
    return holder.startswith(f"{OPERATOR_NAME}-") and cluster.client.get(POD, holder, cluster.home) is None


def _what_is_pending(cluster: Cluster, sidecar_image: str) -> str | None:
    deployment = cluster.client.request("GET", DEPLOYMENT.path(OPERATOR_NAME, cluster.home))
    if not (is_rolled_out(deployment) and deployment["status"].get("readyReplicas")):
        return "the operator is not ready"
    if _old_operator_holds_the_lease(cluster):
        return "the new operator has not taken over"
    daemon_set = cluster.client.get(DAEMON_SET, SIDECAR_NAME, cluster.home)
    if daemon_set is None or daemon_set["spec"]["template"]["spec"]["containers"][0]["image"] != sidecar_image:
        return "the operator has not deployed the sidecars"
    status = daemon_set["status"]
    if status.get("observedGeneration") != daemon_set["metadata"]["generation"]:
        return "the operator has not deployed the sidecars"
    desired = status["desiredNumberScheduled"]
    done = min(status.get("updatedNumberScheduled", 0), status["numberReady"])
    if desired == 0:
        return "no node matches the sidecars' selector and tolerations"
    return None if done == desired else f"{done} of {count(desired, 'sidecar')} are up to date and ready"


def _what_stays_pending(cluster: Cluster, sidecar_image: str) -> str | None:
    """Checks twice, since an operator changes the DaemonSet a moment after it has taken over."""
    if pending := _what_is_pending(cluster, sidecar_image):
        return pending
    time.sleep(2)
    return _what_is_pending(cluster, sidecar_image)


def _wait(cluster: Cluster, image: str, sidecar_image: str, timeout: int) -> int:
    deadline = time.monotonic() + timeout
    last_printed = None
    while pending := _what_stays_pending(cluster, sidecar_image):
        if failure := _image_failure(cluster, image):
            say(f"The operator's node cannot get {image}: {failure}")
            say("What was running goes on. Push or load the image, or install again with another --image.")
            return 1
        if time.monotonic() > deadline:
            say(f"After {timeout} s, {pending}. To see why: kubectl podthaw status")
            return 1
        if pending != last_printed:
            notify(f"Waiting: {pending}.")
            last_printed = pending
        time.sleep(1)
    say("podthaw is ready.")
    return 0


def run_install(scope: Scope, image: str | None, mode: str | None, pull_secrets: tuple[str, ...], timeout: int) -> int:
    if image is not None and image.split() != [image]:
        raise UnusableInput(f"--image takes a name such as example.com/podthaw:TAG, not {image!r}")
    cluster = Cluster(scope)
    with cluster.explaining():
        require_cluster_admin(cluster, "install")
        before = installed_operator(cluster)
        if before and before.helm_release:
            raise UnusableInput(
                f"podthaw is the Helm release {before.helm_release.name} here: upgrade it with helm, as docs/install.md says"
            )
        secrets = [{"name": name} for name in pull_secrets]
        default_mode = mode
        if before:
            image = image or before.image
            default_mode = mode or before.default_mode
            secrets = secrets or before.pod_spec.get("imagePullSecrets", [])
        if image is None:
            raise UnusableInput("give --image, since podthaw is not installed yet: make image builds one")

        resource = cluster.client.get(CONFIG, CONFIG_NAME)
        if mode and resource:  # before the operator changes, since a PodthawConfig's mode counts above the default
            resource = cluster.client.merge(CONFIG, CONFIG_NAME, None, {"spec": {"remediation": {"mode": mode}}})
        manifest = as_manifest(_objects(cluster.home, image, default_mode, secrets))
        kubectl(scope, "apply", "-f", "-", stdin=manifest, purpose="install podthaw")
        kubectl(
            scope,
            "delete",
            "--ignore-not-found",
            "-f",
            "-",
            stdin=as_manifest(RETIRED_OBJECTS),
            purpose="upgrade podthaw",
        )

        config = config_of(resource, cast(Mode, default_mode or "Safe"))
        in_force = config.remediation.mode
        say(f"podthaw is applied to the namespace {cluster.home}, with the image {image} and the mode {in_force}.")
        if before and image == before.image:
            say("That is the image that it had. To run another build, give its own tag to --image.")
        if own_image := config.image:
            say(f"The sidecars keep {own_image}, which spec.image of the PodthawConfig names.")
        return _wait(cluster, image, own_image or image, timeout) if timeout else 0
