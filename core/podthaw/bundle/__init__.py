"""The Bundle, and the collectors that fill it from the API, from a node and from files."""
