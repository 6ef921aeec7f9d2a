"""Runs kubectl and helm against the cluster, and as the user, that the command was given."""

import subprocess

from podthaw.errors import UnusableInput
from podthaw_cli.scope import Scope


def _run(command: list[str], stdin: bytes, purpose: str) -> bytes:
    try:
        result = subprocess.run(command, input=stdin, capture_output=True, check=False)
    except OSError as error:
        raise UnusableInput(f"cannot {purpose}: it needs {command[0]} ({error.strerror})") from error
    if result.returncode:
        raise UnusableInput(f"cannot {purpose}: {result.stderr.decode(errors='replace').strip()[-300:]}")
    return result.stdout


def _connection_flags(scope: Scope, context: str, user: str, group: str) -> list[str]:
    given = [("kubeconfig", scope.kubeconfig), (context, scope.context), (user, scope.as_user)]
    given += [(group, name) for name in scope.as_groups]
    return [f"--{flag}={value}" for flag, value in given if value]


def kubectl(scope: Scope, *arguments: str, purpose: str, stdin: bytes = b"") -> bytes:
    """`purpose` completes "cannot ..." in the error."""
    flags = _connection_flags(scope, "context", "as", "as-group")
    if scope.as_uid:
        flags.append(f"--as-uid={scope.as_uid}")
    return _run(["kubectl", *flags, *arguments], stdin, purpose)


def helm(scope: Scope, *arguments: str, purpose: str) -> bytes:
    flags = _connection_flags(scope, "kube-context", "kube-as-user", "kube-as-group")
    return _run(["helm", *flags, *arguments], b"", purpose)
