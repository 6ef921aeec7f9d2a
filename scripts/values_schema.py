"""The schema of the chart's values. It refuses any key that the chart would ignore, such as a mistyped mode."""

from typing import Any

from podthaw.api.crds import DEFINITIONS, custom_resource_definition
from podthaw.api.kinds import CONFIG

Schema = dict[str, Any]

_STRING, _BOOLEAN, _OBJECT = {"type": "string"}, {"type": "boolean"}, {"type": "object"}
_STRINGS = {"type": "object", "additionalProperties": _STRING}


def _closed(**properties: Schema) -> Schema:
    return {"type": "object", "additionalProperties": False, "properties": properties}


def _from_crd(schema: Schema) -> Schema:
    """The API server drops a field that it does not know, where Helm is to refuse it."""
    plain = {key: value for key, value in schema.items() if key not in ("description", "default") and "x-" not in key}
    if "properties" in schema:
        plain |= _closed(**{name: _from_crd(child) for name, child in schema["properties"].items()})
    for key in ("items", "additionalProperties"):
        if key in schema:
            plain[key] = _from_crd(schema[key])
    return plain


def values_schema() -> Schema:
    crd = custom_resource_definition(next(definition for definition in DEFINITIONS if definition.kind is CONFIG))
    config = _from_crd(crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"])
    like_the_sidecars = {name: config["properties"][name] for name in ("imagePullSecrets", "tolerations")}
    image = _closed(
        repository=_STRING,
        tag={"type": ["string", "integer"]},
        digest=_STRING,
        pullPolicy=config["properties"]["imagePullPolicy"],
    )
    values = _closed(
        namespaceOverride=_STRING,
        image=image,
        resources=_closed(requests=_OBJECT, limits=_OBJECT),
        nodeSelector=_STRINGS,
        priorityClassName=_STRING,
        commonLabels=_STRINGS,
        config=config,
        monitoring=_BOOLEAN,
        monitoringLabels=_STRINGS,
        networkPolicy=_closed(enabled=_BOOLEAN, **{"from": {"type": "array", "items": _OBJECT}}),
        **like_the_sidecars,
    )
    values["properties"] |= {"global": _OBJECT, "enabled": _BOOLEAN}  # which a parent chart hands down
    return {"$schema": "http://json-schema.org/draft-07/schema#", **values}
