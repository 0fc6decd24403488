"""The table of kernels."""

from collections.abc import Callable
from typing import Any, TypeVar

KERNELS: dict[str, Callable[..., Any]] = {}

KernelT = TypeVar("KernelT", bound=Callable[..., Any])


def kernel(function: KernelT) -> KernelT:
    """Register a function for the operator of its name."""
    KERNELS[function.__name__] = function
    return function
