"""`podthaw inspect`: profiles one pod for a few seconds, and says what it runs or waits for."""
