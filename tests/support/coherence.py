"""What must be true of every diagnosis, whatever its cause."""

import pkgutil
import re
from importlib import import_module
from string import Formatter

from podthaw.explain import terminating
from podthaw.explain.terminating.steps import NextStep

STEPS = {
    step.name: step.text
    for module in pkgutil.iter_modules(terminating.__path__)
    for step in vars(import_module(f"{terminating.__name__}.{module.name}")).values()
    if isinstance(step, NextStep)
}
_NAMES = {name.upper() for text in STEPS.values() for _, name, _, _ in Formatter().parse(text) if name}
_PLACEHOLDER = re.compile(rf"(?<![\w:-])(?:{'|'.join(_NAMES - {'THAWED'})})(?![\w:-])")


def assert_coherent(status):
    diagnosis, evidence = status["diagnosis"], status.get("evidence", {})
    words = f"{diagnosis['summary']} {diagnosis['forceDeleteReason']}"
    assert "Fill in " in diagnosis["nextStep"] or not _PLACEHOLDER.search(diagnosis["nextStep"]), diagnosis
    assert not re.search(r"\bNone\b|\{\w+\}", f"{words} {diagnosis['nextStep']}"), diagnosis
    remedies = diagnosis.get("remedies", [])
    assert not re.search(r"(?i)\bon \S+: `(?!kubectl )", diagnosis["nextStep"]), diagnosis
    assert remedies or "podthaw release" not in diagnosis["nextStep"], diagnosis
    for remedy in remedies:
        assert not re.search(r"\bNone\b|\{\w+\}", remedy["summary"]) and remedy["target"] and remedy["destroys"], remedy
    if re.search("No task|Nothing of the pod (is left|runs)|node is done with", words):
        assert not re.search(r"still has \d+ task|sandbox still runs", words) and not evidence.get("taskCount"), (
            diagnosis
        )
    if "containers have ended" in words:
        assert not re.search(r"still has \d+ task", words), diagnosis
