"""Analyzers, which turn a Bundle into Findings. They touch no file, clock or network."""
