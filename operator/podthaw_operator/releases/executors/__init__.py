"""One module for each action that the operator carries out, as the table of actions names it."""
