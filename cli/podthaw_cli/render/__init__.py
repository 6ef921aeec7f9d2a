"""Tables, documents and pictures."""
