"""Why a pod is stuck: its evidence, its causes and its diagnosis."""
