"""Who sent which signal, from the kernel's tracepoints."""
