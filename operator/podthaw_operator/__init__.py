"""Deploys the sidecars, notices stuck pods, and decides what to do about them."""
