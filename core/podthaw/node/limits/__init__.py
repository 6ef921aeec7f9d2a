"""Readers of what a node runs out of. Each reads a few counters routinely, and finds the holders only near a limit."""
