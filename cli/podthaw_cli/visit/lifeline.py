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


def _pass_on(pipe: int, data: bytes) -> None:
    try:
        while data:
            data = data[os.write(pipe, data) :]
    except BrokenPipeError:  # the command has failed, and its exit status will tell
        pass


def relay(path: str, input_bytes: str, *command: str) -> int:
    """Runs the command on the first `input_bytes` of stdin, and kills it if stdin ends or falls silent."""
    fifo = _open_fifo(path, os.O_RDWR)
    child_stdin, pipe = os.pipe()
    redirect = [(os.POSIX_SPAWN_DUP2, child_stdin, 0)]
    child = os.posix_spawnp(command[0], command, os.environ, file_actions=redirect, setpgroup=0)
    os.close(child_stdin)
    remaining = int(input_bytes)
    is_open = True
    heard_at = time.monotonic()
    while time.monotonic() - heard_at < SILENCE_SECONDS:
        if is_open and not remaining:
            os.close(pipe)
            is_open = False
        if select.select([0], [], [], 0.1)[0]:
            if not (data := os.read(0, 65536)):
                break
            _pass_on(fifo, BEAT)
            _pass_on(2, BEAT)
            _pass_on(pipe, data[:remaining])
            remaining = max(0, remaining - len(data))
            heard_at = time.monotonic()
        ended, status = os.waitpid(child, os.WNOHANG)
        if ended:
            return os.WEXITSTATUS(status) if os.WIFEXITED(status) else 128 + os.WTERMSIG(status)
    os.killpg(child, _SIGKILL)
    return 1


if __name__ == "__main__":
    sys.exit(hold(sys.argv[2]) if sys.argv[1] == "hold" else relay(*sys.argv[2:]))
