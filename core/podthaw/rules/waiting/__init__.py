"""What the threads of a pod that is not on the CPU wait for."""
