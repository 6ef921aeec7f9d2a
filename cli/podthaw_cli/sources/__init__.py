"""What the commands read from: the cluster, this machine or a recording."""
