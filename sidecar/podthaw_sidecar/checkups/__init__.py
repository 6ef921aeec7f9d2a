"""Cheap looks at containers that may be failing a probe, or that hold up their pod's start."""
