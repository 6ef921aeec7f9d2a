"""Which running pods a restarted kubelet would kill.

At its start the kubelet admits every pod anew, and rejects one whose nodeSelector or required node affinity does not
match the node's present labels (generalFilter in pkg/kubelet/lifecycle/predicate.go).
"""

from collections.abc import Iterable, Mapping

from podthaw.api.pods import Pod, pod_of
from podthaw.api.record import Json


def _requirement_holds(requirement: Json, facts: Mapping[str, str]) -> bool:
    value, values = facts.get(requirement["key"]), requirement.get("values") or []
    match requirement["operator"]:
        case "In":
            return value in values
        case "NotIn":
            return value not in values
        case "Exists":
            return value is not None
        case "DoesNotExist":
            return value is None
        case "Gt" | "Lt" as operator:
            try:
                difference = int(value or "") - int(values[0])
            except (ValueError, IndexError):
                return False
            return difference > 0 if operator == "Gt" else difference < 0
    return False


def _term_holds(term: Json, node: Json) -> bool:
    """A term with no requirement matches no node."""
    labels, fields = node["metadata"].get("labels") or {}, {"metadata.name": node["metadata"]["name"]}
    results = [_requirement_holds(requirement, labels) for requirement in term.get("matchExpressions") or ()]
    results += [_requirement_holds(requirement, fields) for requirement in term.get("matchFields") or ()]
    return bool(results) and all(results)


def fits(spec: Json, node: Json) -> bool:
    labels = node["metadata"].get("labels") or {}
    if any(labels.get(key) != value for key, value in (spec.get("nodeSelector") or {}).items()):
        return False
    affinity = (spec.get("affinity") or {}).get("nodeAffinity") or {}
    required = affinity.get("requiredDuringSchedulingIgnoredDuringExecution")
    return required is None or any(_term_holds(term, node) for term in required.get("nodeSelectorTerms") or ())


def rejected_after_a_restart(pods: Iterable[Json], node: Json) -> list[Pod]:
    """Takes the API's own documents. Pods that have finished or are being deleted lose nothing."""
    misfits = [pod_of(document) for document in pods if not fits(document["spec"], node)]
    return [pod for pod in misfits if not pod.finished and pod.deadline is None]
