"""Runs the checks of the node itself, and tracks what they find."""
