"""Runs a command line so that bad input ends in one line and exit status 2."""

import os
import sys

import click

from podthaw.errors import UnusableInput
from podthaw.rules.text import printable


def run(command: click.Command, name: str | None = None) -> int:
    name = name or os.path.basename(sys.argv[0])
    try:
        status = command.main(prog_name=name, standalone_mode=False)
        sys.stdout.flush()
        return status if isinstance(status, int) else 0
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message())
        return 0
    except (UnusableInput, click.ClickException) as error:
        message = error.format_message() if isinstance(error, click.ClickException) else str(error)
        click.echo(f"{name}: {printable(' '.join(message.split()))}", err=True)
        return 2
    except click.Abort:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails again
        return 0
