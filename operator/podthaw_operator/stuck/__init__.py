"""Opens, reconciles and retires StuckPods."""
