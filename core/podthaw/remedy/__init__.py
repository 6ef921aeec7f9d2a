"""What podthaw can do to a stuck pod, and when it may."""
