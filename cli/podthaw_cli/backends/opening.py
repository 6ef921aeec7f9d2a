from podthaw_cli.backends import open_backend

open_source = open_backend  # MOVED
