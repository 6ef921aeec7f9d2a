"""Carries out the actions that change a pod's object."""
