"""Recordings: their format, their archives, and the Kubernetes objects saved in them."""
