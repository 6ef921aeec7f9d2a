"""Starts podthaw-operator, or says what to install where only the command line is."""

from podthaw.extras import exit_without_extra


def main() -> None:
    exit_without_extra("operator")
    from podthaw_operator.main import main as start

    start()
