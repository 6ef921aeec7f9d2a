"""Records how containers end, and why those that were asked to stop have not."""
