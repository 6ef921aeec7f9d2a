"""One module for each cause, with its rule and its next steps. `table` puts them in order."""
