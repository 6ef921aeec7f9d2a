"""For tests of who may do what."""

from podthaw.kube.client import ApiError


def refused(call):
    """The API server's refusal, or an empty string."""
    try:
        call()
    except ApiError as error:
        return str(error)
    return ""
