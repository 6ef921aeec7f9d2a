"""One module for each action that the sidecar carries out, as the table of actions names it."""
