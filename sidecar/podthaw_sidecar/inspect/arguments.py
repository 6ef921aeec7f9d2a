"""Masks a command line. It keeps what looks like a name, a path or a small number, and hides all else.

This is stricter than `podthaw.masking.mask`, because an argument can be a secret with no name before it.
"""

import re
from itertools import pairwise

from podthaw.masking import MASK

_MAX_WORDS = 24
_LONGEST_VALUE = 100
_MAX_BYTES = 8192
_SECRET_NAME = re.compile(
    r"(?i)pass|pwd|secret|token|key|cred|auth|sign|salt|seed|cookie|session|bearer|private|dsn|licen[cs]e|"
    r"(?<![a-z])(?:pw|pin|psk|sk|otp|pat|jwt|code|header|hook)(?![a-z])"
)
# As in mysql -p, redis-cli -a, curl -u and -H, and the scripts of sh -c and node -e.
_SECRET_LETTERS = "pPaukwHced"
_PIECE = r"(?:[A-Z]?[a-z]{1,16}|\d{1,5}[kKmMgGsh]?i?|v\d{1,2})"
_PLAIN = re.compile(rf"[./:]*{_PIECE}(?:[-_./:,]+{_PIECE}){{0,7}}/?")
_CODE_FILE = re.compile(r"[\w./-]+\.(?:py|pyz|jar|war|[cm]?js|ts|rb|php|pl|sh|dll|ya?ml|json|toml|conf|ini)")
_JAVA_CLASS = re.compile(r"(?:[a-z]{1,20}\.){0,8}(?:[A-Z][a-z]{2,20}){1,6}")
_FLAG = re.compile(
    r"--[a-zA-Z][-\w.]{0,50}|-D[\w.-]{1,60}|-XX:[-+]?\w{1,50}|-X[a-z]{1,12}\d{0,6}[kKmMgG]?|-[a-zA-Z]|-[a-z][-a-z.]{1,30}"
)
_VARIABLE = re.compile(r"[A-Za-z_][\w.]{0,50}")
_URL = re.compile(r"([a-z][a-z0-9+:]{0,20}://)(?:.*@)?([\w.-]{1,60}(?::\d{1,5})?)?(/?)([/?#;].*)?", re.DOTALL)
_HARMLESS_FLAGS = ("-cp", "-classpath", "-ea", "-port", "-addr", "-config", "-workers")


def _mask_value(text: str) -> str:
    if url := _URL.fullmatch(text):
        scheme, host, slash, rest = url.groups("")
        login = f"{MASK}@" if "@" in text else ""
        path = f"/{MASK}" if rest else ""
        return f"{scheme}{login}{host}{slash}{path}"
    looks_like_a_login = re.fullmatch(r"[^:./]+:[^:]*[^:\d][^:]*", text) and not text.endswith((":app", ":application"))
    is_plain = _PLAIN.fullmatch(text) or _CODE_FILE.fullmatch(text) or _JAVA_CLASS.fullmatch(text)
    return text if is_plain and not looks_like_a_login and len(text) <= _LONGEST_VALUE else MASK


def _takes_a_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name)) or (len(name) == 2 and name[0] == "-" and name[1] in _SECRET_LETTERS)


def _mask_word(word: str) -> str:
    name, equals, value = word.partition("=")
    if word[:2] != "--" and word[2:3] not in ("", "=") and _takes_a_secret(word[:2]) and name not in _HARMLESS_FLAGS:
        return word[:2] + MASK  # the value is attached
    if word.startswith("-") and not _FLAG.fullmatch(name):
        return word if word in ("-", "--") else MASK
    if equals and value.strip("=") and (word.startswith("-") or _VARIABLE.fullmatch(name)):
        return f"{name}={MASK if _takes_a_secret(name) else _mask_value(value)}"
    return name + equals if word.startswith("-") else _mask_value(word)


def mask_arguments(command_line: bytes) -> list[str]:
    words = command_line[:_MAX_BYTES].decode(errors="replace").rstrip("\0").split("\0")
    if len(words) == 1:  # a process that has rewritten its title
        words = words[0].split()
    if len(command_line) > _MAX_BYTES:
        words[-1:] = [MASK]  # a URL that is cut before its @ would show its login as the host
    shown = [word if re.fullmatch(r"[\w./+-]{1,100}:?", word) else MASK for word in words[:1]]
    for before, word in pairwise(words[:_MAX_WORDS]):
        is_hidden = (
            "=" not in before and not _CODE_FILE.fullmatch(before) and _takes_a_secret(before.rpartition("/")[2])
        )
        # A flag that follows may be the next flag, or a password that begins with a dash.
        shown.append(MASK if is_hidden and not re.match(r"--[a-z][-a-z]+(?:=|$)", word) else _mask_word(word))
    if len(words) > _MAX_WORDS:
        shown.append("…")
    return shown
