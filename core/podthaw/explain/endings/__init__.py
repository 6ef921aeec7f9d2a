"""Who ended a container, and how to say so."""
