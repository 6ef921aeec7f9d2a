"""What holds a namespace that is being deleted. Its own conditions say where to look."""

import re
from collections.abc import Iterator
from typing import Any

from podthaw.api.kinds import API_SERVICE, CLAIM, POD
from podthaw.api.stuck import Cause
from podthaw.bundle.model import Bundle, Get, ListAll, ListRemaining, Query, Subject
from podthaw.explain.blockers import CHECK_CONTROLLERS, HoldCause, held_by_finalizers, held_by_pod
from podthaw.explain.engine import KindAnalyzers
from podthaw.explain.finding import Finding
from podthaw.explain.namespace_errors import explain_controller_error
from podthaw.explain.storage.claims import PROTECTION
from podthaw.explain.storage.holders import behind_the_finalizers
from podthaw.kube.pods import Pod
from podthaw.kube.policies import Namespace
from podthaw.kube.services import ApiService
from podthaw.quotes import gist, quote
from podthaw.reading import Unread, value_or
from podthaw.remedy.commands import fill
from podthaw.text import count, listing

# … unable to retrieve the complete list of server APIs: metrics.k8s.io/v1beta1: stale GroupVersion discovery
_GROUP_VERSION = re.compile(r"(?:: |, )([a-z0-9][a-z0-9.-]*)/(v\d\w*): ")
# Some resources are remaining: pods. has 2 resource instances, widgets.example.com has 1 resource instances
_REMAINING = re.compile(r"([a-z0-9-]+)\.([a-z0-9.-]*) has (\d{1,9}) resource instances")
# Failed to delete all resource types, 1 remaining: unexpected items still remain in namespace: shop for gvr: /v1, …
_ONLY_PODS_REMAIN = re.compile(r"(?:[^:]*: )?unexpected items still remain(?:(?!webhook).)*")
_MAX_RESOURCES = 20
_DISCOVERY_FAILURE = "NamespaceDeletionDiscoveryFailure"

_REPAIR_API = (
    "Bring its backend back, which destroys nothing. If that is gone for good: `kubectl delete apiservice {name}`. "
    "This destroys that API for the whole cluster, and leaves behind whatever it stored."
)
_LIST = "Have someone who may see them run `kubectl get {resource} -n {namespace} -o yaml`. This destroys nothing."
_FINALIZE = (
    "Repair that controller. Only it, or a write to the namespace's finalize subresource, removes the finalizer."
)


def _messages(namespace: Namespace) -> dict[str, str]:
    """Of its true conditions, by type."""
    return {
        condition.type: condition.message for condition in namespace.status.conditions if condition.status == "True"
    }


def _failing_apis(namespace: Namespace) -> list[Get]:
    group_versions = _GROUP_VERSION.findall(_messages(namespace).get(_DISCOVERY_FAILURE, ""))
    return [Get(API_SERVICE, f"{version}.{group}") for group, version in dict.fromkeys(group_versions)]


def _remaining_resources(namespace: Namespace) -> list[tuple[Query[Any], str, int]]:
    """For each, the query that lists it, its name for kubectl, and how many objects the controller counts."""
    name, resources = namespace.metadata.name, []
    message = _messages(namespace).get("NamespaceContentRemaining", "")
    for resource, group, number in _REMAINING.findall(message)[:_MAX_RESOURCES]:
        full_name = f"{resource}.{group}".rstrip(".")
        query: Query[Any] = ListAll(POD, name) if full_name == "pods" else ListRemaining(resource, group, name)
        resources.append((query, full_name, int(number)))
    return resources


def _dead_apis(namespace: Namespace, bundle: Bundle) -> Iterator[Finding]:
    for query in _failing_apis(namespace):
        api = bundle.answer(query)
        if api is None:
            continue
        summary = "This API does not answer, so no namespace can be shown to be empty."
        if isinstance(api, ApiService):
            if service := api.spec.service:
                summary += f" Its backend is the Service {service.namespace}/{service.name}."
            if failing := [condition for condition in api.status.conditions if condition.status != "True"]:
                summary += f" It reports: {gist(quote('', failing[0].message))}"
        step = fill(_REPAIR_API, {"name": query.name})
        yield Finding(Subject(API_SERVICE.name, query.name), HoldCause.API_UNAVAILABLE, summary, step)


def _remaining_content(namespace: Namespace, bundle: Bundle) -> Iterator[Finding]:
    name = namespace.metadata.name
    for query, resource, number in _remaining_resources(namespace):
        listed = bundle.answer(query)
        if isinstance(listed, Unread):
            summary = f"The namespace still has {count(number, 'object')} of this resource, which could not be read."
            if (finalizers := _messages(namespace).get("NamespaceFinalizersRemaining")) is not None:
                summary += f" {finalizers}."
            step = fill(_LIST, {"resource": resource, "namespace": name})
            yield Finding(Subject(resource, "", name), HoldCause.CONTENT_UNREAD, summary, step)
        elif isinstance(query, ListRemaining):
            for found in listed:
                # The claim's protection ends with its pods, which are listed themselves.
                but = PROTECTION if found.kind == CLAIM.name else None
                yield from behind_the_finalizers(found, resource, bundle, but)


def _controller_errors(namespace: Namespace, bundle: Bundle, has_pods: bool) -> Iterator[Finding]:
    types = ["NamespaceDeletionContentFailure", "NamespaceDeletionGroupVersionParsingFailure"]
    if not _failing_apis(namespace):
        types.append(_DISCOVERY_FAILURE)
    for error in filter(None, map(_messages(namespace).get, types)):
        if not (has_pods and _ONLY_PODS_REMAIN.fullmatch(error)):
            yield from explain_controller_error(namespace.metadata.name, error, bundle)


def _what_holds_it(namespace: Namespace, bundle: Bundle) -> list[Finding]:
    if not namespace.terminating:
        return []
    subject = Subject.of_object(namespace)
    pods = value_or(bundle.all(Pod, subject.name), [])
    findings = [
        *_dead_apis(namespace, bundle),
        *map(held_by_pod, pods),
        *_remaining_content(namespace, bundle),
        *held_by_finalizers(namespace, "namespace"),
        *_controller_errors(namespace, bundle, has_pods=bool(pods)),
    ]
    if foreign := [finalizer for finalizer in namespace.spec.finalizers if finalizer != "kubernetes"]:
        summary = f"It waits for the controller of {listing(foreign)}, in spec.finalizers."
        findings.append(Finding(subject, Cause.FINALIZER, summary, _FINALIZE, finalizers=foreign))
    if not findings:
        summary = "Nothing was found that holds it. Its controller looks again within a few minutes."
        if messages := _messages(namespace):
            summary += f" Its last report was: {gist(quote('', ' '.join(messages.values())))}"
        findings.append(Finding(subject, HoldCause.CONTROLLER_LATE, summary, CHECK_CONTROLLERS))
    return findings


ANALYZERS = KindAnalyzers(Namespace, holders=_what_holds_it)
