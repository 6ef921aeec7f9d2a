"""Answers PodReleases, and carries out the actions that change a pod's object."""
