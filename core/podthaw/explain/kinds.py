"""The kinds of object that `why` explains. Each module named here has a KindAnalyzers called ANALYZERS."""

from importlib import import_module

from podthaw.explain.engine import Engine

_MODULES = (
    "pods",
    "namespaces",
    "claims",
    "volumes",
)

ENGINE = Engine(import_module(f"{__package__}.{name}").ANALYZERS for name in _MODULES)
