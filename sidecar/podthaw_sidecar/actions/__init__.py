"""Carries out remedies on the node: `check` permits a request, `runner` records it, and an executor acts."""
