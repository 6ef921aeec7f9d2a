"""Rates, diagnosis and remediation policy. Pure: no file, clock or network."""
