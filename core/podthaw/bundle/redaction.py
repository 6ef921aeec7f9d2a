"""Takes out of a recording's answers what people must not pass on: commands, environment values and bits of logs."""

import re
import secrets
from typing import Any

import msgspec

from podthaw.api.record import Json, digest
from podthaw.bundle.answers import Answers, map_strings
from podthaw.bundle.model import ReadLog
from podthaw.masking import mask, mask_query

# Of a revision's template. Each becomes a digest, so that a replay still tells that it changed.
_PRIVATE_LISTS = ("command", "args")
_PRIVATE_MAPS = ("annotations", "volumeAttributes", "options")
# Exec lifecycle hook ([sh -c exit 3]) for Container "app" in Pod …
_HOOK = re.compile(r"hook \(\[.*(?=\]\) for Container)|hook \(\[.*", re.DOTALL)
# command 'sh -c exit 3' exited with 3, or command "sh -c sleep 9" timed out, or command timed out: "sh -c sleep 9" timed out
_RUN = re.compile(r"""(command (?:timed out: )?['"]).*(['"] (?:exited with|timed out))""", re.DOTALL)


def _hidden(value: object, salt: str) -> str:
    """The salt is thrown away, so nobody can try a guess."""
    return digest(f"{salt}{value}")


def _redact_template(part: Any, salt: str, key: str = "") -> Any:
    if isinstance(part, list):
        return [_redact_template(inner, salt, key) for inner in part]
    if not isinstance(part, dict):
        if isinstance(part, str):
            return mask(mask_query(part) if key == "path" else part)
        return part
    redacted: Json = {}
    for name, inner in part.items():
        if name in _PRIVATE_LISTS and inner:
            redacted[name] = {"value": _hidden(inner, salt)}  # a change of a `value` is told without the value
        elif name in _PRIVATE_MAPS and isinstance(inner, dict):
            redacted[name] = {entry: _hidden(value, salt) for entry, value in inner.items()}
        elif name == "value" and "name" in part:
            redacted[name] = _hidden(inner, salt)
        else:
            redacted[name] = _redact_template(inner, salt, name)
    return redacted


def _redact(part: Any, salt: str, with_logs: bool, key: str = "") -> Any:
    if isinstance(part, list | tuple):
        return [_redact(inner, salt, with_logs, key) for inner in part]
    if not isinstance(part, dict):
        return part
    if key == "template" and "packed" in part:
        return _redact_template(msgspec.json.decode(part["packed"]), salt)
    redacted = {name: _redact(inner, salt, with_logs, name) for name, inner in part.items()}
    # A container that never started has the runtime's error there. Any other has its own words, or the end of its log.
    if key == "terminated" and not with_logs and part.get("reason") not in ("StartError", "ContainerCannotRun"):
        redacted.pop("message", None)
    return redacted


def _without_commands(_: str, text: str) -> str:
    return _RUN.sub(r"\1…\2", _HOOK.sub("hook ([…", text))


def redacted(answers: Answers, with_logs: bool) -> Json:
    """The document to store."""
    kept = [answer for answer in answers.answers if with_logs or answer.key.query != ReadLog.__name__]
    plain = msgspec.to_builtins(msgspec.structs.replace(answers, answers=kept), builtin_types=(bytes,))
    document: Json = map_strings(_redact(plain, secrets.token_hex(16), with_logs), _without_commands)
    return document
