"""PodInspections."""
