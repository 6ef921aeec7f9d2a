"""Read-only readers of a node: its cgroups and /proc, its container runtime and its logs. Start at `tree`."""
