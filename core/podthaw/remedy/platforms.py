from podthaw.remedy.commands import from_a_pod

__all__ = ["from_a_pod"]  # MOVED
from_a_pod = from_a_pod  # MOVED
