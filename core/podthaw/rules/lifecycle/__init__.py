"""The life of a StuckPod, as a state machine."""
