"""Takes evidence about stuck pods."""
