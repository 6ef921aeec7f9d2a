"""Reads that the caller may lack the right to make."""

from collections.abc import Callable
from typing import TypeVar

from podthaw.kube.client import ApiError

T = TypeVar("T")


def if_allowed(read: Callable[[], T]) -> T | None:
    """The result, or None if the API server answers 403. `read` must finish its requests before it returns."""
    try:
        return read()
    except ApiError as error:
        if error.status != 403:
            raise
        return None
