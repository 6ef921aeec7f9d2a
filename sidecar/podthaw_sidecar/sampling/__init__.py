"""The sampling loop, the views that it hands out, and the slow collectors that run beside it."""
