"""Asks the sources about stuck pods, on a live node and in a recording alike."""
