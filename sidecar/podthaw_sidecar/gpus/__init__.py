"""GPU use by pod and process."""
