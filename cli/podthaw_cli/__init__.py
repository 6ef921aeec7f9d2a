"""`podthaw`, also installed as `kubectl-podthaw`."""

import podthaw  # noqa: F401  # which keeps this package's moved modules importable
