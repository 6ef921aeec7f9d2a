"""Applies this release's CRDs. The chart runs it before an upgrade, since Helm upgrades none."""

import sys

import click

from podthaw.api.crds import DEFINITIONS, custom_resource_definition
from podthaw.api.kinds import CRD
from podthaw.errors import UnusableInput
from podthaw.kube.client import ApiError, Client
from podthaw.program import run


@click.command()
def upgrade_crds() -> None:
    client = Client("podthaw-crds")
    try:
        for definition in DEFINITIONS:
            client.apply(CRD, custom_resource_definition(definition))
    except ApiError as error:
        raise UnusableInput(str(error)) from error


if __name__ == "__main__":
    sys.exit(run(upgrade_crds))
