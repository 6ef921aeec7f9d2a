"""How each program starts and ends: bad input gets one line and exit status 2."""

import errno
import logging
import os
import sys

import click

from podthaw.errors import UnusableInput
from podthaw.masking import mask
from podthaw.text import printable

_CLOSED_PIPE = 141  # as if by SIGPIPE. Click would exit 1, which `podthaw check` uses for a problem
_UNWRITABLE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def version() -> str:
    from importlib import metadata  # slow to import, and --help does without

    return metadata.version("podthaw")


class _MaskingFormatter(logging.Formatter):
    """Libraries log the API server's answers as they are, and a traceback can quote anything."""

    def format(self, record: logging.LogRecord) -> str:
        return mask(super().format(record))


def configure_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_MaskingFormatter("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(level=logging.INFO, handlers=[handler])


def _discard_output() -> None:
    """Points stdout at /dev/null, so that the flush at exit does not fail again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _invoke(command: click.Command, name: str) -> int:
    stdout = sys.stdout
    try:
        status = command.main(prog_name=name, standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message())
        status = 0
    except SystemExit:
        if sys.stdout is not stdout:  # click exits by itself on a closed pipe, and this is the only trace of why
            raise BrokenPipeError from None
        raise
    sys.stdout.flush()
    return status if isinstance(status, int) else 0


def run(command: click.Command, name: str | None = None) -> int:
    name = name or os.path.basename(sys.argv[0])
    try:
        return _invoke(command, name)
    except UnusableInput as error:
        message = str(error)
    except click.ClickException as error:
        message = error.format_message()
    except click.Abort:
        return 130
    except BrokenPipeError:
        _discard_output()
        return _CLOSED_PIPE
    except OSError as error:
        if error.errno not in _UNWRITABLE:
            raise
        _discard_output()
        message = f"cannot write the output: {error.strerror}"
    click.echo(f"{name}: {printable(' '.join(mask(message).split()))}", err=True)
    return 2
