"""Samples, publishes, and carries out requests on its own node."""

import podthaw  # noqa: F401  # which keeps this package's moved modules importable
