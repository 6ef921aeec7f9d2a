"""The port's self-signed certificate, which is new at each start. Its key is never on a disk."""

import os
import ssl
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

from podthaw.errors import UnusableInput
from podthaw.rules.text import clip

# A child process, since a library that can write a certificate would stay in memory for good.
_COMMAND = (
    "openssl req -x509 -config /dev/null -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 3650"
    " -subj /CN=podthaw -addext subjectAltName=DNS:podthaw -keyout - -out -"
)


@contextmanager
def _as_file(data: bytes) -> Iterator[str]:
    """A pipe's path. Python loads a key only from a path, and the operator has no folder that it may write to."""
    reading, writing = os.pipe()
    try:
        with open(writing, "wb") as pipe:
            pipe.write(data)
        yield f"/proc/self/fd/{reading}"
    finally:
        os.close(reading)


def server_context() -> ssl.SSLContext:
    try:
        made = subprocess.run(_COMMAND.split(), stdin=subprocess.DEVNULL, capture_output=True, check=False)
    except OSError as error:
        raise UnusableInput(f"cannot run openssl to make a certificate for /metrics: {error.strerror}") from error
    if made.returncode:
        said = clip(made.stderr.decode(errors="replace"), 400)
        raise UnusableInput(f"openssl made no certificate for /metrics (status {made.returncode}): {said}")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)  # TLS 1.2 or later
    context.options |= ssl.OP_NO_RENEGOTIATION
    with _as_file(made.stdout) as certificate, _as_file(made.stdout) as key:
        context.load_cert_chain(certificate, key)
    return context
