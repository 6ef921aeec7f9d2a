"""Turns the plain manifests into the chart's templates, so that the two cannot drift apart."""

import json
import re
from typing import Any

import yaml

from podthaw.api.kinds import DEFAULT_MODE_VARIABLE
from podthaw.api.record import NAMESPACE

Document = dict[str, Any]

HEADER = '{{- $namespace := include "podthaw.namespace" . }}\n'


class Template:
    """Puts a token into a document for each expression, and swaps the tokens once the document is text."""

    def __init__(self) -> None:
        self._expressions: list[str] = []

    def value(self, expression: str) -> str:
        """The field is left out where the expression is empty. `--reuse-values` can lack any value."""
        self._expressions.append(expression)
        return f"TOKEN{len(self._expressions) - 1}"

    def merged(self, own: Document | None, *values: str) -> str:
        return self.value(f"merge {_literal(own or {})} {' '.join(f'({value} | default dict)' for value in values)}")

    def text(self, document: Document) -> str:
        def field(match: re.Match[str]) -> str:
            indent, key, number = match.groups()
            return f"{indent}{{{{- with {self._expressions[int(number)]} }}}}\n{indent}{key}: {{{{ toJson . }}}}\n{indent}{{{{- end }}}}"

        text = yaml.safe_dump(document, sort_keys=False, width=1000).replace("{{", "{{`{{`}}")
        text = re.sub(rf"(?m): {NAMESPACE}$", ": {{ quote $namespace }}", text).replace(NAMESPACE, "{{ $namespace }}")
        return re.sub(r"(?m)^( +)(\w+): TOKEN(\d+)$", field, text)


def _literal(value: object) -> str:
    return f"(fromJson `{json.dumps(value)}`)" if value else "(dict)"


def _default_mode(template: Template, container: Document) -> None:
    """Helm creates the PodthawConfig after the operator, which must not run in another mode until then."""
    mode = 'dig "remediation" "mode" "" (.Values.config | default dict)'
    own, variable = _literal({"env": container["env"]}), f'dict "name" "{DEFAULT_MODE_VARIABLE}" "value" ({mode})'
    container["env"] = template.value(f'concat (get {own} "env") (ternary (list) (list ({variable})) (empty ({mode})))')


def _pod_values(template: Template, pod_template: Document) -> None:
    pod, labels = pod_template["spec"], pod_template["metadata"]["labels"]
    container = pod["containers"][0]
    pod_template["metadata"]["labels"] = template.merged(labels, ".Values.commonLabels")
    container["image"] = template.value('include "podthaw.image" .')
    container["imagePullPolicy"] = template.value(".Values.image.pullPolicy")
    container["resources"] = template.value(f".Values.resources | default {_literal(container['resources'])}")
    pod["imagePullSecrets"] = template.value(".Values.imagePullSecrets")
    pod["tolerations"] = template.value(".Values.tolerations")
    pod["nodeSelector"] = template.merged(pod["nodeSelector"], ".Values.nodeSelector")
    if own := pod.get("priorityClassName"):
        given = 'hasKey .Values "priorityClassName"'
        pod["priorityClassName"] = template.value(f'ternary .Values.priorityClassName "{own}" ({given})')


def _templated(document: Document, labels: tuple[str, ...]) -> str:
    template, kind = Template(), document["kind"]
    document["metadata"]["labels"] = template.merged(
        document["metadata"].get("labels"), *labels, ".Values.commonLabels"
    )
    if kind in ("Deployment", "Job"):
        _pod_values(template, document["spec"]["template"])
    if kind == "Deployment":
        _default_mode(template, document["spec"]["template"]["spec"]["containers"][0])
    if kind == "NetworkPolicy":
        rule = document["spec"]["ingress"][0]
        rule["from"] = template.value(f'.Values.networkPolicy.from | default (get {_literal(rule)} "from")')
    text = "---\n" + template.text(document)
    return _only_if('include "podthaw.makesNamespace" .', text) if kind == "Namespace" else text


def _only_if(condition: str, text: str) -> str:
    return f"{{{{- if {condition} }}}}\n{text}{{{{- end }}}}\n"


def pre_upgrade_hook(manifest: str) -> str:
    """Helm creates the objects in the order of their weights, and deletes them once the last has finished."""
    documents = list(yaml.safe_load_all(manifest))
    for weight, document in enumerate(documents):
        # A Job that has failed stays, for its log.
        when_deleted = "hook-succeeded" if document["kind"] == "Job" else "hook-succeeded,hook-failed"
        document["metadata"]["annotations"] = {
            "helm.sh/hook": "pre-upgrade",
            "helm.sh/hook-weight": str(weight),
            "helm.sh/hook-delete-policy": f"before-hook-creation,{when_deleted}",
        }
    when = 'and .Release.IsUpgrade (lookup "v1" "Namespace" "" $namespace)'  # a failed install may have made none
    return template_of([yaml.safe_dump_all(documents, sort_keys=False)], when)


def template_of(manifests: list[str], condition: str | None = None, labels: tuple[str, ...] = ()) -> str:
    text = "".join(_templated(document, labels) for text in manifests for document in yaml.safe_load_all(text))
    return HEADER + (_only_if(condition, text) if condition else text)
