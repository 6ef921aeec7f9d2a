"""Each module here is one source of evidence, named SOURCE. Nothing else lists them."""
