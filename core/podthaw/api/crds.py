"""Builds the CustomResourceDefinitions from the records."""

import ast
import inspect
from itertools import pairwise
from typing import NamedTuple

import msgspec
from msgspec import inspect as types

from podthaw.api import config, history, inspection, kinds, release, stuck, usage
from podthaw.api.record import GROUP, Condition, Json, Record

# Each writer owns its own entries of these lists under server-side apply.
_LIST_KEYS: dict[type, str] = {Condition: "type", stuck.ActionRecord: "id"}
# Owned whole, which keeps managedFields from doubling an object's size.
_ATOMIC = {usage.UsageStatus, usage.NodeStatus, inspection.InspectionStatus, stuck.Evidence, stuck.Diagnosis}
_SCALARS: dict[type, str] = {types.StrType: "string", types.IntType: "integer", types.BoolType: "boolean"}
_CONSTRAINTS = {"ge": "minimum", "le": "maximum", "pattern": "pattern", "max_length": "maxLength"}


def _descriptions(record: type) -> dict[str, str]:
    """Each field's description, which is the string literal under it in the record's source."""
    definition = ast.parse(inspect.getsource(record)).body[0]
    assert isinstance(definition, ast.ClassDef)
    return {
        ast.unparse(statement.target): ast.literal_eval(following.value)
        for statement, following in pairwise(definition.body)
        if isinstance(statement, ast.AnnAssign) and isinstance(following, ast.Expr)
    }


def _object_schema(record: types.StructType, with_defaults: bool) -> Json:
    descriptions = _descriptions(record.cls)
    properties = {}
    for field in record.fields:
        schema = {"description": descriptions[field.name], **_schema(field.type, with_defaults)}
        if with_defaults and field.default not in (None, msgspec.NODEFAULT):
            schema["default"] = field.default
        elif with_defaults and isinstance(field.type, types.StructType):
            schema["default"] = {}
        properties[field.encode_name] = schema
    result: Json = {"type": "object", "properties": properties}
    if required := [field.encode_name for field in record.fields if field.required]:
        result["required"] = required
    if record.cls in _ATOMIC:
        result["x-kubernetes-map-type"] = "atomic"
    return result


def _schema(kind: types.Type, with_defaults: bool) -> Json:
    match kind:
        case types.UnionType():
            options = [_schema(t, with_defaults) for t in kind.types if not isinstance(t, types.NoneType)]
            if len(options) == 1:
                return options[0]
            constraints = {key: value for option in options for key, value in option.items() if key != "type"}
            return {"x-kubernetes-int-or-string": True, **constraints}
        case types.StructType():
            return _object_schema(kind, with_defaults)
        case types.ListType():
            schema: Json = {"type": "array", "items": _schema(kind.item_type, with_defaults)}
            if kind.max_length is not None:
                schema["maxItems"] = kind.max_length
            if key := _LIST_KEYS.get(getattr(kind.item_type, "cls", object)):
                schema |= {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": [key]}
            return schema
        case types.DictType(value_type=types.AnyType()):
            return {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        case types.DictType():
            return {"type": "object", "additionalProperties": _schema(kind.value_type, with_defaults)}
        case types.LiteralType():
            return {"type": "string", "enum": list(kind.values)}
    limits = {key: value for name, key in _CONSTRAINTS.items() if (value := getattr(kind, name, None)) is not None}
    return {"type": _SCALARS[type(kind)], **limits}


def _column(name: str, path: str, kind: str = "string", wide: bool = False) -> Json:
    return {"name": name, "type": kind, "jsonPath": path} | ({"priority": 1} if wide else {})


def _immutable(*fields: str) -> list[Json]:
    rule = "has(self.{0}) == has(oldSelf.{0}) && (!has(self.{0}) || self.{0} == oldSelf.{0})"
    return [{"rule": rule.format(field), "message": f"spec.{field.strip('_')} is immutable"} for field in fields]


class Definition(NamedTuple):
    kind: kinds.Kind
    description: str
    spec: type[Record]
    status: type[Record]
    columns: list[Json]
    spec_rules: list[Json] = []


_AGE = _column("Age", ".metadata.creationTimestamp", "date")
_SAMPLED = _column("Sampled", ".status.sampledAt", "date")
_MILLICORES = _column("Millicores", ".status.cpu.millicores", "integer")
_WORKING_SET = _column("Working-Set", ".status.memory.workingSetBytes", "integer")
_TOP_PROCESS = _column("Top-Process", ".status.processes[0].command")
_NODE = _column("Node", ".spec.nodeName", wide=True)
_RELEASE_RULES = [
    {"rule": "self == oldSelf", "message": "the spec is immutable: create another PodRelease"},
    {"rule": "has(self.stuckPod) != has(self.nodeName)", "message": "give either stuckPod or nodeName"},
    {
        "rule": "!has(self.stuckPod) || (has(self.podUID) && has(self.action) && !has(self.podName))",
        "message": "stuckPod needs podUID and action, and takes no podName",
    },
    {
        "rule": "!has(self.nodeName) || (has(self.podName) == has(self.podUID) && has(self.podName) == has(self.__namespace__))",
        "message": "a running pod needs all of namespace, podName and podUID, and a node none of them",
    },
    {
        "rule": "!has(self.nodeName) || !has(self.action) || (has(self.target) && has(self.reach) && has(self.remedyID))",
        "message": "an action with nodeName needs the target, reach and remedyID of the remedy on offer",
    },
]

DEFINITIONS = [
    Definition(
        kinds.CONFIG,
        "Configures podthaw. Optional, and always named default.",
        config.ConfigSpec,
        config.ConfigStatus,
        [
            _column("Mode", ".status.mode"),
            _column("Ready", '.status.conditions[?(@.type=="Ready")].status'),
            _column("Status", '.status.conditions[?(@.type=="Ready")].message'),
            _AGE,
        ],
    ),
    Definition(
        kinds.POD_USAGE,
        "What the pod of the same name is using. A value that could not be read is absent.",
        usage.UsageSpec,
        usage.UsageStatus,
        [
            _MILLICORES,
            _column("Pattern", ".status.cpu.pattern"),
            _column("Throttled%", ".status.cpu.throttledPercent", "integer"),
            _WORKING_SET,
            _column("OOM", ".status.memory.oomKills", "integer"),
            _TOP_PROCESS,
            _column("Flag", ".status.conditions[0].type"),
            _SAMPLED,
            _column("Highest-Working-Set", ".status.memory.highestWorkingSetBytes", "integer", wide=True),
            _column("Finished", ".status.finishedAt", "date", wide=True),
            _column("Max-Lag", ".status.maxLagSeconds", "integer", wide=True),
            _column("Threads", ".status.tasks.threads", "integer", wide=True),
            _column("Stuck-Cause", ".diagnosis.cause", wide=True),
            _NODE,
        ],
    ),
    Definition(
        kinds.NODE_USAGE,
        "What the node of the same name is using, and what cannot be read there.",
        usage.NodeSpec,
        usage.NodeStatus,
        [
            _MILLICORES,
            _column("Available-Memory", ".status.memoryAvailableBytes", "integer"),
            _column("Pods", ".status.pods", "integer"),
            _column("Orphans", ".status.orphanedPods", "integer"),
            _column("Trouble", ".status.conditions[0].type"),
            _column("Top-Service", ".status.services[0].name"),
            _column("Cgroups", ".status.cgroupVersion"),
            _SAMPLED,
            _column("Behind", ".status.sidecar.behindSince", "date"),
        ],
    ),
    Definition(
        kinds.STUCK_POD,
        "Why a pod will not terminate, and what podthaw did about it. Outlives the pod.",
        stuck.StuckSpec,
        stuck.StuckStatus,
        [
            _column("Phase", ".status.phase"),
            _column("Cause", ".status.diagnosis.cause"),
            _column("Force-Delete", ".status.diagnosis.forceDelete"),
            _column("Remediation", '.status.conditions[?(@.type=="Remediation")].reason'),
            _AGE,
            _column("Summary", ".status.diagnosis.summary"),
            _NODE,
        ],
        # CEL reserves the word namespace.
        _immutable("__namespace__", "podName", "podUID", "nodeName"),
    ),
    Definition(
        kinds.RELEASE,
        "Approves one remedy of a StuckPod, a node or a running pod, once. It is refused unless it can begin within five minutes.",
        release.ReleaseSpec,
        release.ReleaseStatus,
        [
            _column("Stuck-Pod", ".spec.stuckPod"),
            _column("Action", ".spec.action"),
            _column("Dry-Run", ".spec.dryRun", "boolean"),
            # The API server prints the first of these that is set.
            _column("Phase", ".status['rehearsal','phase']"),
            _column("Requested-By", ".spec.requestedBy"),
            _AGE,
            _column("Detail", ".status.detail"),
            _column("Target", ".status.target", wide=True),
            _NODE,
            _column("Running-Pod", ".spec.podName", wide=True),
        ],
        _RELEASE_RULES,
    ),
    Definition(
        kinds.INSPECTION,
        "Asks for a short profile of a pod in the same namespace.",
        inspection.InspectionSpec,
        inspection.InspectionStatus,
        [
            _column("Pod", ".spec.podName"),
            _column("Phase", ".status.phase"),
            _AGE,
            _column("Verdict", ".status.verdict"),
        ],
        _immutable("podName", "seconds"),
    ),
    Definition(
        kinds.SNAPSHOT,
        "A pod's usage and processes from just before a container ended badly, an OOM kill, its completion or its deletion, or early in a sustained burn.",
        usage.SnapshotSpec,
        usage.UsageStatus,
        [
            _column("Pod", ".spec.podName"),
            _column("Reason", ".spec.reason"),
            _column("By", ".status.ending.by"),
            _column("Count", ".status.ending.count", "integer"),
            _MILLICORES,
            _WORKING_SET,
            _TOP_PROCESS,
            _column("Victim", ".status.oom.victims[0].command"),
            _SAMPLED,
            _NODE,
        ],
    ),
    Definition(
        kinds.HISTORY_REQUEST,
        "Asks the nodes for the past of the pods in its namespace. The command line creates and removes it.",
        history.HistorySpec,
        history.HistoryStatus,
        [_column("Since", ".spec.since"), _column("Pod", ".spec.podName"), _AGE],
        [{"rule": "self == oldSelf", "message": "the spec is immutable: create another HistoryRequest"}],
    ),
    Definition(
        kinds.HISTORY_ANSWER,
        "One node's answer to a HistoryRequest, with which it goes.",
        history.AnswerSpec,
        history.AnswerStatus,
        [_column("Node", ".spec.nodeName"), _AGE],
    ),
]


def custom_resource_definition(definition: Definition) -> Json:
    kind = definition.kind
    written_by_user = kind in (kinds.CONFIG, kinds.INSPECTION)
    spec = {"description": "What this object is about.", **_schema(types.type_info(definition.spec), written_by_user)}
    if definition.spec_rules:
        spec["x-kubernetes-validations"] = definition.spec_rules
    status = {"description": "What podthaw found.", **_schema(types.type_info(definition.status), False)}
    root: Json = {
        "description": definition.description,
        "type": "object",
        "properties": {"spec": spec, "status": status},
    }
    if kind is kinds.POD_USAGE:
        diagnosis = _schema(types.type_info(usage.TeamDiagnosis), False)
        root["properties"]["diagnosis"] = {"description": "Why the pod is stuck terminating, if it is.", **diagnosis}
    if kind is kinds.CONFIG:
        spec["default"] = {}
        # The operator fills it in. A default here would turn an install in DryRun into Safe with the first PodthawConfig.
        del spec["properties"]["remediation"]["properties"]["mode"]["default"]
        rule = f"self.metadata.name == '{config.CONFIG_NAME}'"
        root["x-kubernetes-validations"] = [{"rule": rule, "message": f"metadata.name must be {config.CONFIG_NAME}"}]
    else:
        root["required"] = ["spec"]
    version: Json = {"name": "v1", "served": True, "storage": True, "additionalPrinterColumns": definition.columns}
    # Each of these is written whole in one request.
    if kind not in (kinds.SNAPSHOT, kinds.HISTORY_ANSWER):
        version["subresources"] = {"status": {}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": kind.crd_name},
        "spec": {
            "group": GROUP,
            "scope": "Namespaced" if kind.namespaced else "Cluster",
            "names": {
                "kind": kind.name,
                "plural": kind.plural,
                "singular": kind.name.lower(),
                "categories": ["podthaw"],
            },
            "versions": [version | {"schema": {"openAPIV3Schema": root}}],
        },
    }
