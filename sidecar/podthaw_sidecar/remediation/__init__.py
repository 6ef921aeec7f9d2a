"""Checks the operator's requests, and carries them out."""
