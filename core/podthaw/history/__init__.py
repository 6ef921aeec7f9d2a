"""The history's records, and what is computed from them. `model` explains how the history works."""
