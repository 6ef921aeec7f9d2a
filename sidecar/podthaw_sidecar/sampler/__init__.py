"""Reads the node's pods once a second, and hands out immutable views of them. Start with `loop`."""
