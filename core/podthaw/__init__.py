"""What the sidecar, the operator and the command line share."""
