"""Starts podthaw-sidecar, or says what to install where only the command line is."""

from podthaw.extras import exit_without_extra


def main() -> None:
    exit_without_extra("sidecar")
    from podthaw_sidecar.main import main as start

    start()
