"""The port of the sidecar and of the operator: the probes and /metrics."""
