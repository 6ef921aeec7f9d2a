"""The PodthawConfig, and the DaemonSet that it asks for."""
