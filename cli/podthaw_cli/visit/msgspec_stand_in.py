"""The part of msgspec that the node's readers use, in pure Python. In a visit it is imported as `msgspec`.

msgspec is a C extension, so the laptop's build cannot run on the node. This stand-in writes the same JSON, which the real
msgspec then decodes and checks on the laptop. It does not check `Meta` constraints. Most of the 300 records are never
instantiated in a visit, so each one's `__init__` is compiled only at its first use.
"""

import binascii
import json as _json
import math
import sys
from collections.abc import Callable, Mapping
from datetime import datetime
from enum import Enum
from functools import cache
from types import NoneType, SimpleNamespace, UnionType
from typing import Any, ClassVar, NamedTuple, Union, get_args, get_origin, get_type_hints

NODEFAULT: Any = object()
_FROM_FACTORY = object()
_MUTABLE = (list, dict, set)


class DecodeError(ValueError):
    pass


class ValidationError(DecodeError):
    pass


class Raw(bytes):
    """JSON that is left undecoded."""


def Meta(**constraints: object) -> None:
    return None


class _Field(NamedTuple):
    default: Any = NODEFAULT
    default_factory: Callable[[], Any] | None = None
    name: str | None = None  # in JSON


def field(*, default: Any = NODEFAULT, default_factory: Any = None, name: str | None = None) -> _Field:
    if type(default) in _MUTABLE:
        return _Field(NODEFAULT, type(default), name)
    return _Field(default, default_factory, name)


def _compile_init(cls: type["Struct"]) -> Callable[..., None]:
    names: dict[str, Any] = {"_from_factory": _FROM_FACTORY}
    parameters, values = [], []
    for name, (default, factory, _) in cls._struct_fields.items():
        names |= {f"_default_{name}": _FROM_FACTORY if factory else default, f"_factory_{name}": factory}
        parameters.append(name if default is NODEFAULT and not factory else f"{name}=_default_{name}")
        value = f"_factory_{name}() if {name} is _from_factory else {name}" if factory else name
        values.append(f"{name!r}: {value}")
    source = f"def __init__(_self, {', '.join(parameters)}):\n _self.__dict__.update({{{', '.join(values)}}})\n"
    if hasattr(cls, "__post_init__"):
        source += " _self.__post_init__()"
    exec(source, names)
    init: Callable[..., None] = names["__init__"]
    return init


def _first_init(self: "Struct", /, *values: Any, **named: Any) -> None:
    init = type(self).__init__ = _compile_init(type(self))  # type: ignore[method-assign]
    init(self, *values, **named)


def _refuse_change(self: "Struct", name: str, value: object) -> None:
    raise AttributeError(f"immutable type: {type(self).__name__!r}")


class Struct:
    __struct_fields__: ClassVar[tuple[str, ...]] = ()
    _struct_fields: ClassVar[dict[str, _Field]] = {}
    _struct_options: ClassVar[dict[str, Any]] = {}

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__()
        if unknown := options.keys() - {"frozen", "omit_defaults", "rename", "gc", "dict"}:
            raise TypeError(f"the stand-in for msgspec lacks the option {min(unknown)}")
        fields: dict[str, _Field] = {}
        for base in reversed(cls.__bases__):
            fields |= getattr(base, "_struct_fields", {})
        cls._struct_options = options = cls._struct_options | options
        rename = options.get("rename", {})
        for name, annotation in cls.__annotations__.items():
            if getattr(annotation, "__origin__", annotation) is not ClassVar:
                given = cls.__dict__.get(name, NODEFAULT)
                own = given if isinstance(given, _Field) else field(default=given)
                in_json = own.name or (rename(name) if callable(rename) else rename.get(name)) or name
                fields[name] = _Field(own.default, own.default_factory, in_json)
        cls._struct_fields = fields
        cls.__struct_fields__ = tuple(fields)
        methods: dict[str, Any] = {"__init__": _first_init, "__match_args__": tuple(fields)}
        if options.get("frozen"):
            methods |= {"__setattr__": _refuse_change, "__hash__": lambda self: hash(astuple(self))}
        for name, method in methods.items():
            setattr(cls, name, method)

    def __eq__(self, other: object) -> bool:
        return astuple(self) == astuple(other) if type(other) is type(self) else NotImplemented

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in asdict(self).items())})"


def astuple(struct: Any) -> tuple[Any, ...]:
    return tuple(map(struct.__dict__.__getitem__, struct.__struct_fields__))


def asdict(struct: Struct) -> dict[str, Any]:
    return dict(zip(struct.__struct_fields__, astuple(struct), strict=True))


def replace(struct: Struct, /, **changes: Any) -> Struct:
    return type(struct)(**asdict(struct) | changes)


def _is_default(value: object, own: _Field) -> bool:
    return value is own.default or (type(value) in _MUTABLE and type(value) is own.default_factory and not value)


def to_builtins(value: Any) -> Any:
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, Struct):
        omits = value._struct_options.get("omit_defaults")
        pairs = zip(value._struct_fields.values(), astuple(value), strict=True)
        return {own.name: to_builtins(item) for own, item in pairs if not (omits and _is_default(item, own))}
    if isinstance(value, dict):
        return {to_builtins(key): to_builtins(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return list(map(to_builtins, value))
    if isinstance(value, Raw):
        return _json.loads(value)
    if isinstance(value, bytes):
        return binascii.b2a_base64(value, newline=False).decode()
    if isinstance(value, datetime):
        return value.isoformat().replace("+00:00", "Z")
    raise TypeError(f"the stand-in for msgspec cannot encode {type(value).__name__}")


_hints = cache(get_type_hints)


def fields(kind: Any) -> list[SimpleNamespace]:
    return [SimpleNamespace(name=name, type=_hints(kind)[name]) for name in kind.__struct_fields__]


def _as_struct(document: dict[str, Any], kind: Any) -> Any:
    hints = _hints(kind)
    fields = kind._struct_fields.items()
    return kind(**{name: convert(document[own.name], hints[name]) for name, own in fields if own.name in document})


def _as_sequence(items: list[Any], kind: Any, arguments: tuple[Any, ...]) -> Any:
    if hasattr(kind, "_fields"):
        if len(items) > len(kind._fields):
            raise ValueError("too many items")
        return kind(*map(convert, items, _hints(kind).values()))
    if kind is tuple and arguments and arguments[-1] is not ...:
        return tuple(convert(item, own) for item, own in zip(items, arguments, strict=True))
    return kind(convert(item, arguments[0] if arguments else Any) for item in items)


def _as_dict(document: dict[str, Any], key_kind: Any = Any, item_kind: Any = Any) -> dict[Any, Any]:
    return {
        int(key) if key_kind is int else convert(key, key_kind): convert(item, item_kind)
        for key, item in document.items()
    }


def _converted(value: Any, kind: Any) -> Any:
    """NODEFAULT if the value has another JSON type than `kind`."""
    found = type(value)
    if found is str and not value.isascii():
        value.encode()  # refuses half of a surrogate pair
    if kind is Any or kind is found:
        return value
    origin, arguments = get_origin(kind) or kind, get_args(kind)
    if origin in (Union, UnionType):
        if found in arguments:
            return _converted(value, found)
        return next((one for own in arguments if (one := _converted(value, own)) is not NODEFAULT), NODEFAULT)
    if kind is Raw:
        return Raw(encode(value))
    if kind is bytes and found is str:
        return binascii.a2b_base64(value, strict_mode=True)
    if kind is float and found is int:
        return float(value)
    if kind is datetime and found is str:
        return datetime.fromisoformat(value)
    if issubclass(origin, Enum) and found is not NoneType:
        return origin(value)
    if issubclass(origin, Struct) and found is dict:
        return _as_struct(value, origin)
    if issubclass(origin, Mapping) and found is dict:
        return _as_dict(value, *arguments)
    if issubclass(origin, list | tuple | set | frozenset) and found is list:
        return _as_sequence(value, origin, arguments)
    return NODEFAULT


def convert(value: Any, kind: Any) -> Any:
    try:
        converted = _converted(value, kind)
    except (TypeError, ValueError) as error:
        raise ValidationError(str(error)) from error
    if converted is NODEFAULT:
        raise ValidationError(f"Expected {kind}, got {type(value).__name__}")
    return converted


def encode(value: Any) -> bytes:
    return _json.dumps(to_builtins(value), ensure_ascii=False, separators=(",", ":")).encode()


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


def decode(data: bytes | str, *, type: Any = Any) -> Any:
    try:
        document = _json.loads(data, parse_constant=_refuse_constant)
    except ValueError as error:
        raise DecodeError(str(error)) from error
    return convert(document, type)


json = SimpleNamespace(encode=encode, decode=decode)
structs = SimpleNamespace(asdict=asdict, astuple=astuple, fields=fields, replace=replace)
if __name__ == "msgspec":
    sys.modules["msgspec.structs"] = structs  # type: ignore[assignment]
