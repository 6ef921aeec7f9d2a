"""Cuts a recording's answers to a namespace or a workload, so that they name nothing outside it.

A finding can rest on what lies outside: the pods that fill a node, or the process that holds a volume. So the cut works
in two steps:

1. `_Cutter` drops the Events, logs and records of everything outside, and strips the objects that an analyzer has read
   there down to their sizes and states. It notes each name that it meets.
2. `Aliases` replaces those names wherever they stand, also inside sentences, with other-1, other-2 and so on.

A name that the cut itself has too stays, as do the names that every cluster has. A neighbour may be called
`node`, `memory` or `umount`, so such an everyday word is replaced only where it stands as a name.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import count
from typing import Any

from podthaw.api.kinds import (
    CLAIM,
    CONTROLLER_REVISION,
    CRON_JOB,
    DAEMON_SET,
    DEPLOYMENT,
    DISRUPTION_BUDGET,
    ENDPOINT_SLICE,
    JOB,
    LEASE,
    NAMESPACES,
    POD,
    REPLICA_SET,
    SERVICE,
    STATEFUL_SET,
)
from podthaw.api.node_health import NODE_CONDITIONS
from podthaw.api.record import Json
from podthaw.bundle.answers import map_strings
from podthaw.bundle.model import (
    Get,
    GetNodeUsage,
    ListEvents,
    ListEventsWithReason,
    ListNodeUsages,
    ListSnapshots,
    ReadLog,
    Subject,
)
from podthaw.words import is_everyday_word

OUTSIDE = "outside what the recording was cut to"
_WORKLOADS = [
    kind.name for kind in (DEPLOYMENT, STATEFUL_SET, DAEMON_SET, REPLICA_SET, JOB, CRON_JOB, CONTROLLER_REVISION)
]
_OF_AN_APPLICATION = (SERVICE.name, ENDPOINT_SLICE.name, CLAIM.name, DISRUPTION_BUDGET.name)
_BUILT_IN_NAMESPACES = ("default", "kube-system", "kube-public", "kube-node-lease")
_IN_EVERY_CLUSTER = frozenset(
    (
        *(*_BUILT_IN_NAMESPACES, "kube-scheduler", "kube-controller-manager", "podthaw", "podthaw-system"),
        *("kubelet", "containerd", "containerd-shim", "crio", "conmon", "runc", "crun", "systemd", "kernel", "pause"),
        *("kubelet.service", "containerd.service", "crio.service"),
    )
)
_NODE_FIELDS = (
    *("sampledAt", "validUntil", "windowSeconds", "bootID", "kernel", "cgroupVersion", "cpus", "cpu", "pressure"),
    *("memoryTotalBytes", "memoryAvailableBytes", "memoryWorkingSetBytes", "unchecked", "unavailable", "sidecar"),
)
_POD_SPEC_FIELDS = ("nodeName", "resources", "overhead", "priority", "hostNetwork", "schedulerName")
_PORT_FIELDS = ("containerPort", "hostPort", "protocol", "name")
# These hold the API's own words, which a namespace called Running or v1 must not change.
_NO_NAMES = (
    *("query", "kind", "apiVersion", "type", "status", "phase", "cause", "source", "state", "by", "action"),
    "resource",
)
_NAME = re.compile(r"[a-z0-9](?:[a-z0-9-]*[a-z0-9])?")
_WORD = r"(?<![\w-])(?:{})(?![\w-])"
# A pod as NAMESPACE/NAME, and as the kubelet writes it: NAME_NAMESPACE(UID)
_WITH_NAMESPACE = re.compile(rf"(?<![\w/.-])({_NAME.pattern})/({_NAME.pattern})|({_NAME.pattern})_({_NAME.pattern})\(")
# Where an everyday word is a name: -n WORD, pod WORD, "WORD", WORD (PID 7), db.WORD.svc and NAME_NAMESPACE(UID)
_BEFORE_A_NAME = ("-n ", "pod/", "pod ", "pod(s) ", "namespace ")
_AFTER_A_NAME = re.compile(rf" \(PID |\.svc\b|_{_NAME.pattern}\(")
# System OOM encountered, victim process: java, pid: 4711
_OOM_VICTIM = re.compile(r"(?<=victim process: ).*(?=, pid)")

IsInside = Callable[[Subject], bool]


def _dicts_in(value: Any) -> Iterator[Json]:
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    if isinstance(value, list):
        for inner in value:
            yield from _dicts_in(inner)


def _only(document: Json, fields: Iterable[str]) -> Json:
    return {field: document[field] for field in fields if field in document}


def _subject_of(kind: str, document: Json) -> Subject:
    metadata = document.get("metadata", {})
    return Subject(kind, metadata.get("name", ""), metadata.get("namespace"))


class Aliases:
    """The same name gets the same alias everywhere, so that the objects still refer to each other."""

    def __init__(self, own_words: set[str], own_namespace: str) -> None:
        self._own_namespace = own_namespace
        self._kept = own_words | _IN_EVERY_CLUSTER
        self._aliases: dict[str, str] = {}
        self._unused = (alias for number in count(1) if (alias := f"other-{number}") not in self._kept)
        self._in_sentences: set[str] = set()
        self.namespaces: set[str] = set()

    def of(self, name: str) -> str:
        if not name or name in self._kept:
            return name
        if name not in self._aliases:
            self._aliases[name] = next(self._unused)
            self._kept.add(self._aliases[name])
        return self._aliases[name]

    def keep(self, names: Iterable[str]) -> None:
        self._kept.update(names)

    def hide(self, *names: str | None) -> None:
        """Has them replaced in sentences too."""
        self._in_sentences |= {name for name in names if name and name not in self._kept}

    def _hide_pods_in(self, _: str, text: str) -> str:
        """For a pod that is gone, and that only a sentence tells of."""
        for match in _WITH_NAMESPACE.finditer(text):
            namespace, name = (match[1], match[2]) if match[1] else (match[4], match[3])
            if namespace in self.namespaces:
                self.hide(name)
        return text

    def _stands_as_a_name(self, match: re.Match[str]) -> bool:
        word, text = match[0], match.string
        before, after = text[max(0, match.start() - 70) : match.start()], text[match.end() : match.end() + 260]
        if word == text or before.endswith(_BEFORE_A_NAME) or _AFTER_A_NAME.match(after):
            return True
        if (before[-1:], after[:1]) in (('"', '"'), ("_", "(")):
            return True
        for pair in _WITH_NAMESPACE.finditer(before + word + after):
            if pair[1] and pair.start() <= len(before) < pair.end():  # shop/WORD, but not service/web
                is_a_namespace = pair[1] == self._own_namespace or pair[1] in self.namespaces
                return is_a_namespace and pair[2] in self._in_sentences
        return False

    def replaced_in(self, document: Json) -> Json:
        map_strings(document, self._hide_pods_in)
        # Most are one word, and a large cluster has too many for one pattern.
        phrases = sorted((name for name in self._in_sentences if not _NAME.fullmatch(name)), key=len, reverse=True)
        phrase = re.compile(_WORD.format("|".join(map(re.escape, phrases)) or "(?!)"))
        word = re.compile(rf"(?<![A-Za-z0-9-]){_NAME.pattern}(?![A-Za-z0-9])")

        def alias(match: re.Match[str]) -> str:
            if match[0] not in self._in_sentences:
                return match[0]
            return match[0] if is_everyday_word(match[0]) and not self._stands_as_a_name(match) else self.of(match[0])

        def replace(key: str, text: str) -> str:
            if key in _NO_NAMES:
                return text
            return word.sub(alias, phrase.sub(alias, _OOM_VICTIM.sub("…", text)))

        replaced: Json = map_strings(document, replace)
        return replaced


class _Cutter:
    def __init__(self, document: Json, is_inside: IsInside, visited: set[Subject]) -> None:
        self._namespace: str = document["cut"]["namespace"]
        self._is_whole_namespace = "name" not in document["cut"]
        self._is_inside = is_inside
        self._visited = visited
        self._uids = {pod["metadata"]["uid"] for pod in document.get("pods", ())}
        self._uids |= {record["spec"]["podUID"] for record in document.get("stuck", ())}
        self.aliases = Aliases(self._own_words(document), self._namespace)

    def _is_outside(self, subject: Subject) -> bool:
        if subject.kind == NAMESPACES.name:
            return subject.name != self._namespace
        if subject.namespace is None or (subject.kind == LEASE.name and subject.namespace in _BUILT_IN_NAMESPACES):
            return False
        if subject.kind == POD.name or subject.kind in _WORKLOADS:
            return not self._is_inside(subject)
        if subject.kind in _OF_AN_APPLICATION and not self._is_whole_namespace and subject not in self._visited:
            return True
        return subject.namespace != self._namespace

    def _own_words(self, document: Json) -> set[str]:
        """The names within the cut. No sentence counts, since a sentence can name anything."""
        words = {self._namespace, document["cut"].get("name", "")}
        words.update(re.findall(r"other-\d+", str(document)))  # from an earlier cut

        def note(_: str, text: str) -> str:
            words.update((text, *_NAME.findall(text)))  # also the parts of a path or of an image's name
            return text

        for pod in document.get("pods", ()):
            map_strings(_only(pod, ("metadata", "spec")), note)
        for answer in document.get("answers", ()):
            key, value = answer["key"], answer.get("value")
            for found in value if isinstance(value, list) else [value]:
                if isinstance(found, dict) and "kind" in key and "metadata" in found:
                    subject = _subject_of(key["kind"], found)
                    if not self._is_outside(subject):
                        words.add(subject.name)
                        if subject.kind in _WORKLOADS:  # it may have no pod, or none of this revision
                            map_strings(found.get("spec"), note)
        statuses = [
            *document.get("flagged", {}).values(),
            *(one.get("status", {}) for one in document.get("usages", ())),
        ]
        evidence = [record.get("status", {}).get("evidence", {}) for record in document.get("stuck", ())]
        for part in (*statuses, *evidence):
            tasks = part["tasks"] if isinstance(part.get("tasks"), list) else part.get("processes", ())
            words.update(task.get("command", "") for task in tasks)
            # The node's kubelet, runtime and helpers are nobody's workload, and a next step names them.
            for helpers in _only(part, ("mountHelpers", "networkCalls", "haltedPlugins")).values():
                words.update(helper["command"] for helper in helpers)
            map_strings(_only(part, ("daemons", "shims", "services")), note)
        return words

    def hide_object(self, subject: Subject) -> None:
        if not self._is_outside(subject):
            return
        namespace = subject.name if subject.kind == NAMESPACES.name else subject.namespace
        if namespace and namespace != self._namespace:
            self.aliases.namespaces.add(namespace)
        self.aliases.hide(subject.name, namespace)

    def _hide_pod(self, full_name: str) -> None:
        namespace, _, name = full_name.rpartition("/")
        if namespace:
            self.hide_object(Subject(POD.name, name, namespace))

    def hide_neighbours(self, records: Any) -> None:
        """Finds other pods, processes and mounts in podthaw's own records, by the fields that hold them."""
        for part in _dicts_in(records):
            pod = part.get("pod")
            if isinstance(pod, dict):
                pod = f"{pod.get('namespace', '')}/{pod.get('name', '')}"
            for listed in (pod, part.get("pods"), part.get("affects")):
                for full_name in listed if isinstance(listed, list) else [listed]:
                    if isinstance(full_name, str):
                        self._hide_pod(full_name)
            if isinstance(name := part.get("podName"), str):
                self._hide_pod(f"{part.get('namespace', self._namespace)}/{name}")
            self.aliases.hide(part.get("unit"))
            if "command" in part and part.get("podUID") not in self._uids:
                self.aliases.hide(part["command"])
            for path in (part.get("mount"), part.get("path") if "device" in part else None):
                if isinstance(path, str) and "/pods/" in path and not any(uid in path for uid in self._uids):
                    self.aliases.hide(path)

    def _is_own_pod(self, pod: Json | None) -> bool:
        return pod is not None and self._is_inside(Subject(POD.name, pod["name"], pod.get("namespace")))

    def _node_finding(self, finding: Json) -> Json:
        """Its sentences stay only if the heaviest culprit, whom they tell of, is in the cut."""
        culprits = finding.get("culprits", [])
        own = [culprit for culprit in culprits if self._is_own_pod(culprit.get("pod"))]
        self.aliases.keep(culprit.get("command", "") for culprit in own)
        self.hide_neighbours([culprit for culprit in culprits if culprit not in own])
        for victim in finding.get("victims", ()):
            self.hide_neighbours({"pod": victim})
        kept = _only(finding, ("type", "reason", "since", "likely", "warning", "secondsLeft", "wholeNode", "endedAt"))
        kept |= _only(finding, ["interrupted"])
        kept["victims"] = list(filter(self._is_own_pod, finding.get("victims", ())))
        self.aliases.hide(*(culprit.get("detail") for culprit in culprits if culprit not in own))
        if own and own[0] == culprits[0]:
            return kept | _only(finding, ("summary", "nextStep", "about")) | {"culprits": own}
        # The first culprit takes the blame, so one from outside must keep its place.
        unnamed = {"pod": {"name": "other", "namespace": "other"}}
        kept["culprits"] = [culprit if culprit in own else unnamed for culprit in culprits] if own else []
        kept["summary"] = f"{NODE_CONDITIONS.get(finding['type'], finding['type'])} The details lie {OUTSIDE}."
        return kept | {"nextStep": "Ask a cluster administrator to run `kubectl podthaw why` for the node."}

    def node_status(self, status: Json) -> Json:
        self.hide_neighbours(_only(status, ("orphans", "forceDeletedPods")))
        kept = _only(status, _NODE_FIELDS)
        kept["findings"] = list(map(self._node_finding, status.get("findings", ())))
        kept["conditions"] = [
            condition | {"message": NODE_CONDITIONS.get(condition["type"], "")}
            for condition in status.get("conditions", ())
        ]
        kept["forceDeletedPods"] = [
            pod for pod in status.get("forceDeletedPods", ()) if pod.get("podUID") in self._uids
        ]
        return kept

    def stuck_pod(self, record: Json) -> Json:
        evidence = record.get("status", {}).get("evidence", {})
        for fault in evidence.get("nodeFaults", ()):
            neutral = NODE_CONDITIONS.get(fault["type"], fault["type"])
            record = map_strings(record, lambda _, text, old=fault["summary"], new=neutral: text.replace(old, new))  # type: ignore[misc]
        for fault in record.get("status", {}).get("evidence", {}).get("nodeFaults", ()):
            fault.pop("quotes", None)
        for action in record.get("status", {}).get("actions", ()):
            for bystander in action.get("bystanders", ()):
                self._hide_pod(f"{bystander.get('namespace')}/{bystander.get('name')}")
            action.pop("bystanders", None)
        return record

    def _labels(self, labels: Json) -> Json:
        return {key: self.aliases.of(value) for key, value in labels.items()}

    def _container_status(self, status: Json) -> Json:
        kept = _only(status, ("ready", "started", "restartCount")) | {"name": self.aliases.of(status["name"])}
        for field in ("state", "lastState"):
            states = status.get(field, {})
            kept[field] = {name: {k: v for k, v in state.items() if k != "message"} for name, state in states.items()}
        return kept

    def _stripped_pod(self, pod: Json) -> Json:
        """What the scheduler counts, and whether it runs."""
        spec, status = pod.get("spec", {}), pod.get("status", {})
        kept_spec = _only(spec, _POD_SPEC_FIELDS)
        kept_status = _only(status, ("phase", "reason", "startTime", "podIP"))
        kept_status["conditions"] = [
            _only(condition, ("type", "status", "reason", "lastTransitionTime"))
            for condition in status.get("conditions", ())
        ]
        for field, statuses in (("containers", "containerStatuses"), ("initContainers", "initContainerStatuses")):
            kept_spec[field] = [
                _only(container, ("resources", "restartPolicy"))
                | {"name": self.aliases.of(container["name"])}
                | {"ports": [_only(port, _PORT_FIELDS) for port in container.get("ports", ())]}
                for container in spec.get(field, ())
            ]
            kept_status[statuses] = list(map(self._container_status, status.get(statuses, ())))
        if pod["metadata"].get("namespace") == self._namespace:  # it may use the same claim
            claims = [_only(volume, ["persistentVolumeClaim"]) for volume in spec.get("volumes", ())]
            kept_spec["volumes"] = list(filter(None, claims))
        return {"spec": kept_spec, "status": kept_status}

    def object(self, kind: str, found: Json) -> Json:
        subject = _subject_of(kind, found)
        if claim := found.get("spec", {}).get("claimRef"):
            self.hide_object(Subject(CLAIM.name, claim.get("name", ""), claim.get("namespace")))
            if claim.get("namespace") != self._namespace:  # its path or its export is another's mount
                fields = ("capacity", "accessModes", "storageClassName", "volumeMode", "claimRef", "nodeAffinity")
                return found | {"spec": _only(found["spec"], fields)}
        if not self._is_outside(subject):
            return found
        self.hide_object(subject)
        metadata = dict(found["metadata"])
        for owner in metadata.get("ownerReferences", ()):
            if owner.get("kind") != "Node":
                self.aliases.hide(owner.get("name"))
        # Such as app=orders, on the pod orders-5b5cfc86c8-srk5x
        self.aliases.hide(
            *(value for value in metadata.get("labels", {}).values() if subject.name.startswith(f"{value}-"))
        )
        is_near = subject.namespace == self._namespace
        if is_near and (kind != POD.name or subject in self._visited):  # the answer leads to it
            return found
        metadata.pop("annotations", None)
        if not is_near:
            metadata["labels"] = self._labels(metadata.get("labels", {}))
        if kind == POD.name:
            return self._stripped_pod(found) | {"metadata": metadata}
        spec = _only(found.get("spec", {}), ("replicas", "ports", "type", "clusterIP"))
        if kind == SERVICE.name:
            spec["selector"] = self._labels(found.get("spec", {}).get("selector") or {})
        kept = _only(found, ("apiVersion", "kind", "endpoints", "ports", "addressType"))
        for endpoint in kept.get("endpoints") or ():
            self.aliases.hide(endpoint.get("targetRef", {}).get("name"))
        status = {key: value for key, value in found.get("status", {}).items() if key != "conditions"}
        return kept | {"metadata": metadata, "spec": spec, "status": status}

    def _is_own_event(self, event: Json) -> bool:
        about = event.get("involvedObject", {})
        subject = Subject(about.get("kind", POD.name), about.get("name", ""), about.get("namespace"))
        self.hide_object(subject)
        return not self._is_outside(subject)

    def _is_own_snapshot(self, snapshot: Json) -> bool:
        spec = snapshot["spec"]
        kind, _, name = spec.get("workload", "").partition("/")
        candidates = Subject(POD.name, spec["podName"], spec["namespace"]), Subject(kind, name, spec["namespace"])
        return any(map(self._is_inside, candidates))

    def answer(self, answer: Json) -> Json:
        key, value = dict(answer["key"]), answer.get("value")
        query = key["query"]
        subject = Subject(key.get("kind", ""), key.get("name", ""), key.get("namespace"))
        if value in (None, []) and not answer.get("unread", {}).get("why") and "selector" not in key:
            return answer  # a guess that led nowhere, such as the namespace invalid for the host ledger.invalid
        if subject.namespace not in (None, self._namespace):
            self.hide_object(Subject(NAMESPACES.name, subject.namespace or ""))
            if "selector" in key:
                key["selector"] = re.sub(r"(?<==)[\w.-]+", lambda match: self.aliases.of(match[0]), key["selector"])
        if subject.name:
            self.hide_object(subject)
        if value is None:
            return answer | {"key": key}
        if query in (ListEvents.__name__, ReadLog.__name__):
            is_near = subject.namespace == self._namespace and query == ListEvents.__name__
            if self._is_outside(subject) and not is_near:
                return {"key": key, "unread": {"what": "some Events and logs", "why": OUTSIDE}}
        elif query == ListEventsWithReason.__name__:
            value = list(filter(self._is_own_event, value))
        elif query == ListSnapshots.__name__:
            value = list(filter(self._is_own_snapshot, value))
            for snapshot in value:
                self.hide_neighbours(snapshot.get("status", {}).get("ending", {}).get("sender"))
        elif query == GetNodeUsage.__name__:
            value = self.node_status(value)
        elif query == ListNodeUsages.__name__:
            value = {node: self.node_status(status) for node, status in value.items()}
        elif query == Get.__name__:
            value = self.object(subject.kind, value)
        else:
            value = [self.object(subject.kind or found.get("kind") or POD.name, found) for found in value]
        return {"key": key, "value": value}


def cut_answers(document: Json, is_inside: IsInside, visited: set[Subject], others: Iterable[Subject]) -> Json:
    """The pods, StuckPods and usages of `document` are those of the cut already.

    `is_inside` judges pods and workloads, and `visited` are the objects that `why` led to or named. Neither has UIDs. `others` are
    further objects that exist, and that a sentence may name.
    """
    cutter = _Cutter(document, is_inside, visited)
    for subject in others:
        cutter.hide_object(subject)
    cut = dict(document)
    cut["answers"] = list(map(cutter.answer, document.get("answers", ())))
    cut["nodes"] = [
        usage | {"status": cutter.node_status(usage.get("status", {}))} for usage in document.get("nodes", ())
    ]
    cut["stuck"] = list(map(cutter.stuck_pod, document.get("stuck", ())))
    cutter.hide_neighbours([cut["stuck"], cut.get("flagged"), cut.get("usages")])
    return cutter.aliases.replaced_in(cut)
