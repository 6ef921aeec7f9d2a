"""Read-only clients of what runs on a node besides the kernel: the runtime and the logs."""
