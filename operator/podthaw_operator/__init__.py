"""Deploys the sidecars, notices stuck pods, and decides what to do about them."""

import podthaw  # noqa: F401  # which keeps this package's moved modules importable
