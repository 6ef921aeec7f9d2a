"""`podthaw`, also installed as `kubectl-podthaw`."""
