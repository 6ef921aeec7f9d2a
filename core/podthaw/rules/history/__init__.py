"""What is kept of a pod's past, how it is thinned with age, and what follows from it."""
