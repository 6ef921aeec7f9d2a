"""What holds a namespace that is being deleted. Its own conditions say where to look."""

import re
from collections.abc import Iterator

from podthaw.api.kinds import API_SERVICE, CLAIM, NAMESPACES
from podthaw.api.objects import ApiObject, Blocker
from podthaw.rules.chain.blockers import Diagnoses, held_by_finalizers, held_by_pod
from podthaw.rules.chain.claim import CHECK_CONTROLLERS, PROTECTION
from podthaw.rules.chain.objects import Objects, noting
from podthaw.rules.stuck.quoting import gist, quote
from podthaw.rules.stuck.steps import fill
from podthaw.rules.text import count, listing

_GROUP_VERSION = re.compile(r"(?:: |, )([a-z0-9][a-z0-9.-]*)/(v\d\w*): ")
_REMAINING = re.compile(r"([a-z0-9-]+)\.([a-z0-9.-]*) has (\d{1,9}) resource instances")
_MOST_RESOURCES = 20
_REPAIR_API = (
    "Bring its backend back, which destroys nothing. If that is gone for good: `kubectl delete apiservice {name}`. "
    "This destroys that API for the whole cluster, and leaves behind whatever it stored."
)
_LIST = "Have someone who may see them run `kubectl get {resource} -n {namespace} -o yaml`. This destroys nothing."
_MEND = "Mend what the error names; the namespace's controller retries. This destroys nothing."
_FINALIZE = (
    "Repair that controller. Only it, or a write to the namespace's finalize subresource, removes the finalizer."
)


def _dead_apis(message: str, objects: Objects, unasked: list[str]) -> Iterator[Blocker]:
    for group, version in dict.fromkeys(_GROUP_VERSION.findall(message)):
        name, backend, reason = f"{version}.{group}", "", ""
        with noting(unasked):
            if (found := objects.get(API_SERVICE, name)) is None:
                continue
            service, down = found.spec.service, [c for c in found.status.conditions if c.status != "True"]
            backend = f" Its backend is the Service {service.namespace}/{service.name}." if service else ""
            reason = f" It reports: {gist(quote('', down[0].message))}" if down else ""
        summary = f"This API does not answer, so no namespace can be shown to be empty.{backend}{reason}"
        yield Blocker(API_SERVICE.name, name, summary, fill(_REPAIR_API, {"name": name}))


def _content(
    name: str, said: dict[str, str], objects: Objects, unasked: list[str], with_pods: bool
) -> Iterator[Blocker]:
    for resource, group, number in _REMAINING.findall(said.get("NamespaceContentRemaining", ""))[:_MOST_RESOURCES]:
        full = f"{resource}.{group}".rstrip(".")
        if full == "pods" and with_pods:
            continue
        listed = None
        with noting(unasked):
            listed = objects.remaining(resource, group, name)
        if listed is None:
            summary = (
                f"The namespace still has {count(int(number), 'object')} of this resource, which could not be read."
            )
            summary += f" {said['NamespaceFinalizersRemaining']}." if "NamespaceFinalizersRemaining" in said else ""
            yield Blocker(full, "", summary, fill(_LIST, {"resource": full, "namespace": name}), name)
        for found in listed or ():
            # The claim's protection ends with its pods, which are listed themselves.
            yield from held_by_finalizers(found, full, but=PROTECTION if found.kind == CLAIM.name else None)


def namespace_blockers(
    namespace: ApiObject, objects: Objects, diagnoses: Diagnoses, unasked: list[str]
) -> list[Blocker]:
    if not namespace.terminating:
        return []
    name, pods = namespace.metadata.name, None
    said = {c.type: c.message for c in namespace.status.conditions if c.status == "True"}
    with noting(unasked):
        pods = objects.pods_in(name)
    discovery = said.get("NamespaceDeletionDiscoveryFailure", "")
    blockers = [
        *_dead_apis(discovery, objects, unasked),
        *(held_by_pod(pod, diagnoses) for pod in pods or ()),
        *_content(name, said, objects, unasked, with_pods=pods is not None),
        *held_by_finalizers(namespace, "namespace"),
    ]
    errors = [said.get("NamespaceDeletionContentFailure"), said.get("NamespaceDeletionGroupVersionParsingFailure")]
    for error in filter(None, [*errors, None if _GROUP_VERSION.search(discovery) else discovery]):
        if not (pods and "unexpected items still remain" in error):  # which only says that there are pods
            blockers.append(Blocker(NAMESPACES.name, name, f"Its controller reports: {gist(quote('', error))}", _MEND))
    if foreign := [finalizer for finalizer in namespace.spec.finalizers if finalizer != "kubernetes"]:
        summary = f"It waits for the controller of {listing(foreign)}, in spec.finalizers."
        blockers.append(Blocker(NAMESPACES.name, name, summary, _FINALIZE, None, foreign))
    if not blockers:
        last = f" Its last report was: {gist(quote('', ' '.join(said.values())))}" if said else ""
        summary = f"Nothing was found that holds it. Its controller looks again within a few minutes.{last}"
        blockers.append(Blocker(NAMESPACES.name, name, summary, CHECK_CONTROLLERS))
    return blockers
