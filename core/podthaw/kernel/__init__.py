"""Read-only readers of cgroups and /proc under a given root."""
