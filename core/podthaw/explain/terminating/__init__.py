"""Why a pod is stuck terminating, and whether force deletion is safe."""
