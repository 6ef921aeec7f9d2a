"""What programs can depend on. `python -m tests.support.contract` adds today's to tests/released/contract.json."""

import json

import msgspec

from podthaw.api.crds import DEFINITIONS, custom_resource_definition
from podthaw.health import ComponentStatus
from podthaw_cli.main import podthaw
from podthaw_cli.render.check import CheckReport
from podthaw_cli.render.explanation import WhyReport
from podthaw_cli.render.history import History
from podthaw_cli.sizing import Recommendation
from podthaw_operator import metrics as operator_metrics
from podthaw_operator.main import command as operator
from podthaw_sidecar.main import sidecar
from podthaw_sidecar.publish import metrics as sidecar_metrics
from tests.support.kube import TOP

RELEASED = TOP / "tests/released"


def _fields(path, schema):
    yield path, schema.get("type", "any")
    for name, child in schema.get("properties", {}).items():
        yield from _fields(f"{path}.{name}", child)
    if "items" in schema:
        yield from _fields(f"{path}[]", schema["items"])
    yield from ((f"{path}[]={value}", "enum") for value in schema.get("enum", ()))


def _flags(path, command):
    for parameter in command.params:
        for option in parameter.opts if parameter.param_type_name == "option" else ():
            yield f"flag {path} {option}", parameter.type.name
            yield from (
                (f"choice {path} {option}={choice}", "choice") for choice in getattr(parameter.type, "choices", ())
            )
    for name, child in getattr(command, "commands", {}).items():
        yield f"flag {path} {name}", "command"
        yield from _flags(f"{path} {name}", child)


def contract():
    """The JSON of top, why, inspect and snapshots is that of the resources, so the CRDs cover it."""
    found = {}
    for definition in DEFINITIONS:
        schema = custom_resource_definition(definition)["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
        found |= dict(_fields(f"crd {definition.kind.name}", schema))
    outputs = {
        "check": CheckReport,
        "status": ComponentStatus,
        "history": History,
        "recommend": Recommendation,
        "why": WhyReport,
    }
    for command, record in outputs.items():
        for name, schema in msgspec.json.schema(record)["$defs"].items():
            found |= dict(_fields(f"json {command} {name}", schema))
    for name, command in (("podthaw", podthaw), ("podthaw-sidecar", sidecar), ("podthaw-operator", operator)):
        found |= dict(_flags(name, command))
    for table in (
        "POD",
        "CONTAINER",
        "CONDITION",
        "GPU",
        "SAMPLER",
        "CLUSTER",
        "NODE_CONDITION",
        "FORECAST",
        "FILESYSTEM",
        "CONDITION_INFO",
        "NODE_INFO",
        "PROBLEM_INFO",
        "CRASH",
        "EVICTION",
    ):
        for series in getattr(sidecar_metrics, f"{table}_SERIES"):
            found[f"metric podthaw_{series.name}"] = "counter" if series.name.endswith("_total") else "gauge"
    for family in (
        *operator_metrics.ACTIONS_TOTAL.collect(),
        *operator_metrics.RELEASES_TOTAL.collect(),
        *operator_metrics.OperatorCollector(bool, list).collect(),
    ):
        found[f"metric {family.name}{'_total' * (family.type == 'counter')}"] = family.type
    return found


if __name__ == "__main__":
    path = RELEASED / "contract.json"
    path.write_text(json.dumps(contract() | json.loads(path.read_text()), indent=0, sort_keys=True) + "\n")
