"""Writes a document as YAML by feeding the emitter directly. `yaml.dump` first builds a graph of every value."""

import json
from collections.abc import Callable
from functools import lru_cache
from io import StringIO

import yaml

_DUMPER = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
_RESOLVER = yaml.resolver.Resolver()
_MAPPING = yaml.MappingStartEvent(None, None, True, flow_style=False), yaml.MappingEndEvent()
_SEQUENCE = yaml.SequenceStartEvent(None, None, True, flow_style=False), yaml.SequenceEndEvent()


def _encodable(text: str) -> str:
    """Python holds a file name's stray byte as a lone surrogate, which YAML cannot. It is written as an escape."""
    return text.encode(errors="backslashreplace").decode()


@lru_cache(maxsize=4096, typed=True)
def _scalar(value: str | int | None) -> yaml.ScalarEvent:
    if not isinstance(value, str):
        return yaml.ScalarEvent(None, None, (True, False), str(value) if type(value) is int else json.dumps(value))
    reads_as_text = _RESOLVER.resolve(yaml.ScalarNode, value, (True, False)) == _RESOLVER.DEFAULT_SCALAR_TAG  # type: ignore[no-untyped-call]
    return yaml.ScalarEvent(None, None, (reads_as_text, True), _encodable(value))


def _emit(value: object, emit: Callable[[yaml.Event], None]) -> None:
    if isinstance(value, dict):
        emit(_MAPPING[0])
        for key, item in value.items():
            emit(_scalar(key))
            _emit(item, emit)
        emit(_MAPPING[1])
    elif isinstance(value, list | tuple):
        emit(_SEQUENCE[0])
        for item in value:
            _emit(item, emit)
        emit(_SEQUENCE[1])
    else:
        emit(_scalar(value))


def as_yaml(document: object) -> str:
    text = StringIO()
    emit = _DUMPER(text).emit
    emit(yaml.StreamStartEvent())
    emit(yaml.DocumentStartEvent())
    _emit(document, emit)
    emit(yaml.DocumentEndEvent())
    emit(yaml.StreamEndEvent())
    return text.getvalue()
