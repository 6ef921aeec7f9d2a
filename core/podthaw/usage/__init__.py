"""From raw readings of cgroups and processes to the figures of a pod or a node. Nothing here reads a file or a clock.

samples (raw readings) -> recent (the last few of one pod) -> frame (its figures at one tick) -> status (a PodUsage)
"""
