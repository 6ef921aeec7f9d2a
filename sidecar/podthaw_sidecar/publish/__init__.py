"""What the sidecar tells others: PodUsages, the NodeUsage, PodSnapshots and Prometheus metrics."""
