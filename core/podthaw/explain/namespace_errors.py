"""What the errors mean that keep the namespace's controller from deleting its content."""

import re
from collections.abc import Iterator

from podthaw.api.kinds import CRD, NAMESPACES
from podthaw.api.stuck import Cause
from podthaw.bundle.model import Bundle, Subject
from podthaw.explain.blockers import HoldCause
from podthaw.explain.finding import Finding
from podthaw.explain.patterns import PatternTable
from podthaw.explain.terminating.api_server import REFUSERS
from podthaw.kube.extensions import Crd
from podthaw.quotes import gist, quote
from podthaw.reading import value_or
from podthaw.remedy.commands import fill

# conversion webhook for stable.example.com/v1, Kind=Widget failed: Post "https://converter.shop.svc:9443/convert": …
_CONVERSION = re.compile(
    r"conversion webhook for ([a-z0-9.-]+)/\w+, Kind=(\w+) (?:failed: Post \\*\"https://([a-z0-9-]+)\.([a-z0-9-]+)\.svc)?"
)
_MAX_CRDS = 10
_NO_CONVERSION = '{"spec":{"conversion":{"strategy":"None","webhook":null}}}'
_STOP_CONVERTING = (
    "`kubectl patch crd {name} --type=merge -p {patch}`. This destroys conversion for the whole cluster: objects of "
    "this kind that are read in another version can then lose fields."
)
_WEBHOOK_LIVED_HERE = (
    "Nothing can be created in a namespace that is being deleted, so run the webhook in another, and point the CRD's "
    f"spec.conversion at it, which destroys nothing. If it is gone for good: {_STOP_CONVERTING}"
)
_WEBHOOK_ELSEWHERE = (
    "Bring the webhook back, which destroys nothing: `kubectl podthaw why service/{service} -n {namespace}`. "
    f"If it is gone for good: {_STOP_CONVERTING}"
)
_REPAIR_WEBHOOK = (
    "Repair the webhook that spec.conversion names in `kubectl get crd {name} -o yaml`, and its caBundle, which "
    f"destroys nothing. If it is gone for good: {_STOP_CONVERTING}"
)
_AGGREGATED = "`kubectl get apiservices` shows which APIs have a server of their own. This destroys nothing."
_UNKNOWN = (
    "podthaw does not know this error. The log of kube-controller-manager names the resource for which it arises; "
    "search it for {namespace}. This destroys nothing, and the controller retries."
)
_MEANINGS = PatternTable(
    [
        (
            r"unable to transform key|no matching (?:prefix|key)|failed to decrypt|not transformable",
            (
                "The API server cannot decrypt some of its objects.",
                "Put the key or KMS plugin that wrote them back into the API server's EncryptionConfiguration, which "
                "destroys nothing. If it is lost, the objects have to be deleted from etcd.",
            ),
        ),
        (
            r"error resolving resource",
            (
                "The API server cannot serve one of the CRDs, usually for a broken caBundle of its conversion webhook.",
                "Find the CRD for which `kubectl get NAME -n {namespace}` gives this error, and correct its "
                "spec.conversion, or else its schema. The API server's log has the reason. This destroys nothing.",
            ),
        ),
        (
            r"database space exceeded",
            (
                "etcd is over its quota, and takes no writes.",
                "Compact and defragment etcd, and run `etcdctl alarm disarm`. This destroys only old revisions.",
            ),
        ),
        (
            r"request to convert CR (?:from|to) an invalid group/version",
            (
                "Some of its objects are stored in a version that their CRD no longer has.",
                "Add the version that the error names to that CRD's spec.versions again. This destroys nothing.",
            ),
        ),
        (
            r"is forbidden: User|Unauthorized|provide credentials",
            (
                "The namespace's controller may not delete some of its objects.",
                "Check that `kubectl get clusterrolebinding system:controller:namespace-controller` exists, and that "
                "an aggregated API accepts the cluster's front-proxy certificate. This destroys nothing.",
            ),
        ),
        (
            r"content is not a list|could not find the requested resource|does not allow this method|no kind \S+ is registered",
            (
                "An API advertises a resource that it cannot list or delete.",
                f"Upgrade that API's server, or remove its APIService if it is left over. {_AGGREGATED}",
            ),
        ),
        (
            r"currently unable to handle the request|error trying to reach service",
            ("An API that stores some of its objects does not answer.", f"Bring its server back. {_AGGREGATED}"),
        ),
        (
            r"too many requests|\(re\)initializing|[Tt]imeout|timed out|deadline exceeded",
            (
                "The API server does not get through listing or deleting some of its objects.",
                "If it has very many of one kind, wait, or delete them in batches. Otherwise look in the API server's "
                "log for a CRD whose conversion webhook fails, and at `kubectl get --raw '/readyz?verbose'`.",
            ),
        ),
    ]
)


def _failing_conversions(namespace: str, error: str, bundle: Bundle) -> Iterator[Finding]:
    for match in list(_CONVERSION.finditer(error))[:_MAX_CRDS]:
        group, kind, service, its_namespace = match.groups("")
        crds = value_or(bundle.all(Crd), [])
        name = next((crd.metadata.name for crd in crds if (crd.spec.group, crd.spec.names.kind) == (group, kind)), "")
        if its_namespace == namespace:
            trouble = f"was the Service {namespace}/{service}, in this very namespace"
            step = _WEBHOOK_LIVED_HERE
        elif service and "x509" not in error:
            trouble = f"is the Service {its_namespace}/{service}, which does not answer"
            step = _WEBHOOK_ELSEWHERE
        else:
            trouble = "fails"
            step = _REPAIR_WEBHOOK
        crd = f"the CRD {name}" if name else f"their CRD in the group {group}"
        summary = (
            f"Its {kind} objects cannot be listed, and so not deleted: the conversion webhook of {crd} {trouble}. "
            f"The controller reports: {gist(quote('', error[match.start() :]), 250)}"
        )
        values = {"name": name, "service": service, "namespace": its_namespace, "patch": _NO_CONVERSION}
        subject = Subject(CRD.name, name or f"{kind}.{group}")
        yield Finding(subject, HoldCause.CONVERSION_FAILS, summary, fill(step, values))


def explain_controller_error(namespace: str, error: str, bundle: Bundle) -> list[Finding]:
    """One message can hold the errors of several resources."""
    subject = Subject(NAMESPACES.name, namespace)
    reported = f"Its controller reports: {gist(quote('', error))}"
    findings = list({found.subject: found for found in _failing_conversions(namespace, error, bundle)}.values())
    for pattern, refusal_step, who in REFUSERS:
        if match := pattern.search(error):
            summary = f"{who.format(match[1])}, which blocks the deletion of its content. {reported}"
            step = fill(refusal_step.text.replace("the pod", "the namespace"), {"name": match[1]})
            findings.append(Finding(subject, Cause.ADMISSION_BLOCKED, summary, step, variant=match[1]))
    if findings:
        return findings
    meaning, step = _MEANINGS.find(error) or ("", _UNKNOWN)
    summary = f"{meaning} {reported}".strip()
    return [Finding(subject, HoldCause.CONTROLLER_ERROR, summary, fill(step, {"namespace": namespace}))]
