"""Each pod's GPU use, from NVML and from the kernel's DRM counters."""
