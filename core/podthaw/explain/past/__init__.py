"""What is over: endings of pods that are gone or well again, and the timeline of `why --since`."""
