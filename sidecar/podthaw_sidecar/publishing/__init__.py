"""PodUsage, NodeUsage, PodSnapshot and /metrics."""
