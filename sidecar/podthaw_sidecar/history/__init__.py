"""The flight recorder: what the node keeps of its pods, and how it is asked."""
