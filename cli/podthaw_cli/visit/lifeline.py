"""Runs on the node, and ends the visit's pod once the client is gone.

    client ── exec's stdin ──> relay ── FIFO ──> hold, the container's main process
                                 └──> the collector

The client sends the collector's input, and then a byte every second. `relay` passes a beat on to `hold`, and echoes one
on stderr, so both ends notice a connection that died silently. When `hold` exits, the runtime kills all else in the
container, the Job is finished, and the cluster deletes it.

This text is handed to `python3 -c`. A stock image has no compiled modules, so it imports only what is quick.
"""

import os
import select
import sys
import time

BEAT = b"\0"
EXEC_WAIT_SECONDS = 45
SILENCE_SECONDS = 30
_LINGER_SECONDS = 3  # lets the runtime pass on the last of the output
_SIGKILL = 9


def _open_fifo(path: str, mode: int) -> int:
    try:  # noqa: SIM105, contextlib is slow to import
        os.mkfifo(path, 0o600)
    except FileExistsError:
        pass
    return os.open(path, mode | os.O_NONBLOCK)


def hold(path: str) -> int:
    fifo = _open_fifo(path, os.O_RDONLY)
    seconds = EXEC_WAIT_SECONDS
    while select.select([fifo], [], [], seconds)[0]:
        if not os.read(fifo, 4096):
            time.sleep(_LINGER_SECONDS)
            break
        seconds = SILENCE_SECONDS
    return 0


def _receive(
    fifo: int, seconds: float
) -> "bytes | None":  # quoted, so that an old Python gets as far as the collector's message
    """What the client has sent in that time, if anything. It is empty once the client is gone."""
    if not select.select([0], [], [], seconds)[0]:
        return None
    try:
        os.write(fifo, BEAT)
        os.write(2, BEAT)
        return os.read(0, 65536)
    except OSError:
        return b""


def relay(path: str, input_bytes: str, *command: str) -> int:
    """Runs the command on the first `input_bytes` of stdin, and kills it if stdin ends or falls silent."""
    fifo = _open_fifo(path, os.O_RDWR)
    # A file, since a pipe to a command that is slow to read would hold up the beats.
    with open(f"{path}.input", "w+b") as file:
        os.unlink(file.name)
        while remaining := int(input_bytes) - file.tell():
            if not (data := _receive(fifo, SILENCE_SECONDS)):
                return 1
            file.write(data[:remaining])
        file.flush()
        os.lseek(file.fileno(), 0, os.SEEK_SET)
        redirect = [(os.POSIX_SPAWN_DUP2, file.fileno(), 0)]
        child = os.posix_spawnp(command[0], command, os.environ, file_actions=redirect, setpgroup=0)
    heard_at = time.monotonic()
    while time.monotonic() - heard_at < SILENCE_SECONDS and (data := _receive(fifo, 0.1)) != b"":
        if data:
            heard_at = time.monotonic()
        ended, status = os.waitpid(child, os.WNOHANG)
        if ended:
            return os.WEXITSTATUS(status) if os.WIFEXITED(status) else 128 + os.WTERMSIG(status)
    os.killpg(child, _SIGKILL)
    return 1


if __name__ == "__main__":
    sys.exit(hold(sys.argv[2]) if sys.argv[1] == "hold" else relay(*sys.argv[2:]))
