"""Samples, publishes, and carries out requests on its own node."""
