"""Reads Kubernetes objects as people save them: a List or one object, JSON or YAML, in any Unicode encoding."""

import json
from typing import Any, NamedTuple, TypeVar

import msgspec
import yaml

from podthaw.errors import UnusableInput, first_line

T = TypeVar("T")


class Saved(NamedTuple):
    items: list[Any]
    is_list: bool


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _documents(text: str) -> list[Any]:
    if text.startswith(("{", "[")):
        documents, end = [], 0
        while end < len(text):  # `jq '.items[]'` prints one object after another
            document, end = json.JSONDecoder().raw_decode(text, end)
            documents.append(document)
            while text[end : end + 1].isspace():
                end += 1
        return documents
    if any(isinstance(event, yaml.AliasEvent) for event in yaml.parse(text, yaml.SafeLoader)):
        raise ValueError("YAML aliases are not accepted, since they can expand without bound")
    return [document for document in yaml.safe_load_all(text) if document is not None]


def load_objects(name: str, data: bytes, kind: str, record: type[T]) -> Saved:
    try:
        documents = _without_nulls(_documents(data.decode(json.detect_encoding(data)).lstrip("\ufeff").strip()))
    except yaml.MarkedYAMLError as error:
        line = f" on line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UnusableInput(f"{name} is not valid JSON or YAML: {error.problem}{line}") from error
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise UnusableInput(f"{name} is not valid JSON or YAML: {first_line(error)}") from error
    items, is_list = [], False
    for document in documents:
        if isinstance(document, dict) and ("items" in document or str(document.get("kind")).endswith("List")):
            document = document.get("items", [])
        is_list |= isinstance(document, list)
        items += document if isinstance(document, list) else [document]
    wanted = [item for item in items if isinstance(item, dict) and item.get("kind", kind) == kind]
    if not wanted and (items or not is_list):
        raise UnusableInput(f"{name} holds no {kind}: save it with kubectl get {kind.lower()}s -o json")
    try:
        return Saved(msgspec.convert(wanted, list[record], strict=False), is_list)  # type: ignore[valid-type]
    except msgspec.ValidationError as error:
        raise UnusableInput(f"{name} holds a {kind} that cannot be read: {first_line(error)}") from error
