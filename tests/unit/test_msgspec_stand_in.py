"""The stand-in that a visit imports as msgspec must do to the real records what msgspec does."""

import inspect
import json
import marshal
import random
import subprocess
import sys
from collections.abc import Mapping
from datetime import UTC, datetime
from enum import Enum
from importlib import import_module
from types import NoneType, UnionType
from typing import Union, get_args, get_origin, get_type_hints

import msgspec
import pytest

from podthaw_cli.visit import msgspec_stand_in, payload

TEXTS = ("", "a", "500m", "password=hunter2", 'é "\\\n\u2028😀')
# No reader makes these: they are the operator's settings, and the queries and bundles of the analyzers.
NOT_ON_A_NODE = ("podthaw.api.config", "podthaw.bundle.model", "podthaw.bundle.case")
LOADER = """
import marshal, sys, zlib
payload, script, cases = marshal.load(sys.stdin.buffer)
exec(payload["importer"])
sys.meta_path.insert(0, MemoryImporter(marshal.loads(zlib.decompress(payload["bytecode"])), True))
import msgspec
from importlib import import_module
exec(script)
marshal.dump([outcome(*case) for case in cases], sys.stdout.buffer)
"""


def outcome(module, name, text):
    """It runs here on msgspec, and in a bare Python on the stand-in."""
    kind = getattr(import_module(module), name)
    try:
        record = msgspec.json.decode(text, type=kind)
    except msgspec.DecodeError:
        return "refused"
    try:
        hashes_alike = hash(record) == hash(msgspec.json.decode(text, type=kind))
    except TypeError:
        hashes_alike = None
    copy = msgspec.structs.replace(record)
    # Whether a value that equals its default is left out depends on its identity, so both are compared after a decode.
    return msgspec.json.encode(copy), list(msgspec.structs.asdict(record)), copy == record, hashes_alike


def records():
    for name in sorted(payload.module_files()):
        if name.startswith("podthaw.") and name not in NOT_ON_A_NODE:
            for kind in vars(import_module(name)).values():
                is_record = isinstance(kind, type) and issubclass(kind, msgspec.Struct) and kind.__module__ == name
                if is_record and not getattr(kind, "__parameters__", ()):
                    yield kind


def document_of(kind, chance, depth=0):
    origin, arguments = get_origin(kind) or kind, get_args(kind)
    size = chance.randrange(3) if depth < 4 else 0

    def inner(own):
        return document_of(own, chance, depth + 1)

    if origin in (Union, UnionType):
        return document_of(chance.choice(arguments), chance, depth)
    plain = {
        NoneType: [None],
        bool: [False, True],
        int: [0, 1, -7, 2**53 + 1],
        float: [0, 0.0, 1.5, -1e-7, 1e22],
        str: TEXTS,
        bytes: ["", "AP8="],
        datetime: [datetime(2026, 1, 5, 8, 0, 1, tzinfo=UTC).isoformat(), "2026-01-05T08:00:01.250000Z"],
        msgspec.Raw: ["a", ["kubepods", "pod1"]],
    }
    if kind in plain:
        return chance.choice(plain[kind])
    if not isinstance(origin, type):
        raise NotImplementedError(kind)
    if issubclass(origin, Enum):
        return chance.choice(list(origin)).value
    if issubclass(origin, msgspec.Struct):
        fields = [field for field in msgspec.structs.fields(origin) if field.required or chance.random() < size / 2]
        return {field.encode_name: inner(field.type) for field in fields} | {"unknown": [1]}
    if hasattr(origin, "_fields"):
        return list(map(inner, get_type_hints(origin).values()))
    if origin is tuple and arguments[-1] is not ...:
        return list(map(inner, arguments))
    if issubclass(origin, Mapping) and arguments:
        return {inner(arguments[0]): inner(arguments[1]) for _ in range(size)}
    if origin in (list, tuple, set, frozenset):
        return [inner(arguments[0]) for _ in range(min(size, 1) if "set" in origin.__name__ else size)]
    raise NotImplementedError(kind)


def cases_of(kind, chance):
    for number in range(8):
        document = document_of(kind, chance)
        if kind.__name__ == "_JsonLine":  # an empty Raw cannot be encoded
            document["cgroupName"] = "a"
        if number > 5:
            document[chance.choice(list(document))] = chance.choice([None, "a", 1, 1.5, True, [], {}])
        yield kind.__module__, kind.__name__, json.dumps(document)


def normalised(case, result):
    if result == "refused":
        return result
    encoded, *rest = result
    return msgspec.json.decode(encoded, type=getattr(import_module(case[0]), case[1])), *rest


def test_each_record_decodes_compares_and_encodes_as_with_msgspec():
    chance = random.Random(1)
    cases, tested = [], set()
    for kind in records():
        try:
            msgspec.json.Decoder(kind)
            cases += list(cases_of(kind, chance))
            tested.add(kind.__name__)
        except (TypeError, NameError, NotImplementedError):  # it holds something that is not JSON
            continue
    assert len(tested) > 150
    assert {"Pod", "DiskFacts", "DaemonFacts", "RuntimeSample", "NodeLogs", "_JsonLine", "OomKill"} <= tested
    stdin = marshal.dumps((marshal.loads(payload.pack(b"")), inspect.getsource(outcome), cases))
    done = subprocess.run([sys.executable, "-ISc", LOADER], input=stdin, stdout=subprocess.PIPE, check=True)
    for case, theirs in zip(cases, marshal.loads(done.stdout), strict=True):
        assert normalised(case, theirs) == normalised(case, outcome(*case)), case


@pytest.mark.parametrize("library", [msgspec, msgspec_stand_in], ids=["msgspec", "stand-in"])
def test_defaults_renaming_and_freezing(library):
    class Base(library.Struct, rename=str.upper, omit_defaults=True, frozen=True):
        first: int
        items: list[int] = []

    class Child(Base):
        share: float | None = library.field(default=None, name="%")

    assert Child(1).items is not Child(1).items and Child(1) != Base(1)
    assert library.json.encode(Child(1)) == b'{"FIRST":1}'
    assert library.json.encode(Child(1, [2], share=float("inf"))) == b'{"FIRST":1,"ITEMS":[2],"%":null}'
    with pytest.raises(AttributeError):
        Child(1).first = 2
    with pytest.raises(TypeError):
        Child()
    for text in ('{"FIRST":1,"%":NaN}', '{"FIRST":1', '{"first":1}', "[]"):
        with pytest.raises(library.DecodeError):
            library.json.decode(text, type=Child)
