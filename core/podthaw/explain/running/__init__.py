"""What is wrong with a running pod, judged by its figures. `conditions` lists the analyzers and runs them."""
