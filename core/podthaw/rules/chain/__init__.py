"""What a stuck pod holds up, and what holds a namespace or a claim."""
