from podthaw_sidecar.inspect.arguments import mask_arguments

masked = mask_arguments  # MOVED
