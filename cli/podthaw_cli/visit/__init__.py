"""A visit: one short-lived pod on a node that has no sidecar, and the collector that runs in it."""
