"""The part of psutil that the node's readers use. In a visit it is imported as `psutil`, which is a C extension."""


def disk_usage(path: str) -> tuple[int, int, int]:
    """A named tuple with psutil's `total`, `used` and `free`."""
    import shutil  # loads three compression libraries, and few pods have a tmpfs worth measuring

    return shutil.disk_usage(path)
