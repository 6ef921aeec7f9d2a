"""The analyzers of a node's own evidence, which become the conditions of its NodeUsage."""
