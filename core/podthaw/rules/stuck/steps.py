"""Fills in a finding's next step. A test holds docs/runbook.md to the texts."""

import shlex
from string import Formatter

from podthaw.rules.stuck.causes.table import STEPS


def render(step: str, values: dict[str, str]) -> str:
    """Values are quoted for the shell, since a pod can choose some of them. An unknown one is its name in capitals."""
    names = {name for _, name, _, _ in Formatter().parse(STEPS[step]) if name}
    return STEPS[step].format_map({name: shlex.quote(values.get(name) or name.upper()) for name in names})
