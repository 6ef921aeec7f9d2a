"""The rules that say what is wrong with a running pod. `table` lists them."""
